"""The user's folders, and somewhere to write even on a read-only root file system."""

import atexit
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gpt2run.errors import UserError

_stand_ins: dict[Path, Path] = {}


def expand_home(path: str | Path) -> Path:
    """As a shell does. `Path.expanduser` raises on `~name` when there is no such user."""
    return Path(os.path.expanduser(path))


def writable_folder(preferred: Path) -> Path:
    """`preferred` if it can be written, else a private folder that goes when the process ends."""
    try:
        preferred.mkdir(parents=True, exist_ok=True)
        if os.access(preferred, os.W_OK):
            return preferred
    except OSError:
        pass
    if preferred not in _stand_ins:
        _stand_ins[preferred] = private_folder(None, "/dev/shm")
    return _stand_ins[preferred]


@contextmanager
def scratch_folder(cache_dir: Path) -> Iterator[Path]:
    """In the cache rather than /tmp, which is often too small for a model."""
    with tempfile.TemporaryDirectory(dir=writable_folder(cache_dir / "scratch")) as folder:
        yield Path(folder)


def private_folder(*parents: str | None) -> Path:
    """A new folder that only this user can enter, in the first of `parents` that allows one."""
    for parent in parents:
        try:
            return Path(tempfile.mkdtemp(prefix="gpt2run-", dir=parent))
        except OSError:
            continue
    raise UserError("no temporary folder can be written; mount one at /tmp or /dev/shm")


@atexit.register
def remove_stand_ins() -> None:
    for folder in _stand_ins.values():
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def staged(out: Path, require_replaceable: Callable[[Path], None]) -> Iterator[Path]:
    """A hidden folder beside `out` that takes its place if the block ends well."""
    out = out.resolve()
    require_replaceable(out)
    stage = out.with_name(f".{out.name}.{uuid.uuid4().hex[:8]}")
    try:
        (stage / "new").mkdir(parents=True)
        yield stage / "new"
        require_replaceable(out)
        try:
            if out.exists():
                out.rename(stage / "old")
            (stage / "new").rename(out)
        finally:
            if not out.exists() and (stage / "old").exists():
                (stage / "old").rename(out)
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror or error}") from None
    finally:
        shutil.rmtree(stage, ignore_errors=True)
