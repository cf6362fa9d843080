"""The user's folders, and somewhere to write even on a read-only root file system."""

import atexit
import contextlib
import fcntl
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gpt2run.errors import UserError

_stand_ins: dict[Path, Path] = {}
_lasting = contextlib.ExitStack()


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
    with _own_folder(writable_folder(cache_dir / "scratch")) as folder:
        yield folder


def lasting_folder(cache_dir: Path) -> Path:
    """A scratch folder that goes when the process ends."""
    return _lasting.enter_context(scratch_folder(cache_dir))


@contextmanager
def _own_folder(parent: Path) -> Iterator[Path]:
    """It is locked while in use, so those of a killed process are known, and removed here."""
    for left in parent.glob(".gpt2run-*"):
        with contextlib.suppress(OSError), (left / "lock").open("r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if (left / "new").exists() and (left / "old").exists():
                continue  # killed between two renames: these are the user's only copies
            shutil.rmtree(left)
    folder = parent / f".gpt2run-{uuid.uuid4().hex[:8]}"
    (folder / "new").mkdir(parents=True)
    try:
        with (folder / "locking").open("wb") as held:
            with contextlib.suppress(OSError):  # without locks, it is never taken for litter
                fcntl.flock(held, fcntl.LOCK_EX)
                (folder / "locking").rename(folder / "lock")
            yield folder / "new"
    finally:
        shutil.rmtree(folder, ignore_errors=True)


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
    _lasting.close()
    for folder in _stand_ins.values():
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def staged(out: Path, require_replaceable: Callable[[Path], None]) -> Iterator[Path]:
    """A hidden folder beside `out` that takes its place if the block ends well."""
    out = out.resolve()
    require_replaceable(out)
    try:
        with _own_folder(out.parent) as new:
            yield new
            require_replaceable(out)
            old = new.with_name("old")
            try:
                if out.exists():
                    out.rename(old)
                new.rename(out)
            finally:
                if not out.exists() and old.exists():
                    old.rename(out)
    except OSError as error:
        raise UserError(f"cannot write {out}: {error.strerror or error}") from None
