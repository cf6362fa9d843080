"""Unpacks a tar or zip: plain files only, inside one folder, up to a stated size."""

import lzma
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from gpt2run.console.progress import progress
from gpt2run.console.wording import excerpt, size_text
from gpt2run.errors import UserError
from gpt2run.models.filenames import is_archive
from gpt2run.models.text_files import broken

MOST_BYTES = 32 * 10**9  # five steps of 1558M
MOST_MEMBERS = 10_000
# Weights barely compress, so an archive that grows more than this holds something else.
MOST_EXPANSION, EXPANSION_ALLOWANCE_BYTES = 20, 100 * 10**6

_Member = tuple[str, int, Callable[[], IO[bytes] | None] | None]  # name, size, opener if a file


def unpack(archive: Path, folder: Path) -> None:
    packed = archive.stat().st_size
    limit = min(MOST_BYTES, packed * MOST_EXPANSION + EXPANSION_ALLOWANCE_BYTES)
    total = 0
    folder.mkdir(parents=True)
    try:
        with archive.open("rb") as file, progress(f"Unpacking {archive.name}", packed) as advance:
            zipped = file.read(2) == b"PK"
            file.seek(0)
            for count, (name, size, opener) in enumerate((_zip if zipped else _tar)(file), 1):
                total += size
                if total > limit or count > MOST_MEMBERS:
                    raise UserError(
                        f"{archive} expands past the limit of {size_text(limit)} or "
                        f"{MOST_MEMBERS:,} files. If you trust it, unpack it and name the folder."
                    )
                target = _inside(folder, name, archive)
                before = file.tell()
                if opener and (source := opener()):
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with source, target.open("wb") as sink:
                        shutil.copyfileobj(source, sink, 2**20)
                advance(max(0, file.tell() - before))
    except (
        tarfile.TarError,
        zipfile.BadZipFile,
        zlib.error,
        lzma.LZMAError,
        EOFError,
        RuntimeError,  # a password, or a method of compression that Python lacks
        ValueError,
        OSError,
    ) as error:
        if isinstance(error, OSError) and error.errno:
            raise UserError(f"cannot unpack {archive} into {folder}: {error.strerror}") from None
        if isinstance(error, tarfile.ReadError) and not total and not is_archive(archive.name):
            raise broken(archive, "a model's folder, or a tar or zip archive of one") from None
        found = f"{size_text(packed)} that are cut off or damaged ({str(error).splitlines()[0]})"
        raise broken(archive, "a whole tar or zip archive", found) from None


def _inside(folder: Path, name: str, archive: Path) -> Path:
    # `tar` of an absolute path, as in Colab, keeps its leading slash. That is harmless to drop.
    parts = PurePosixPath(name.replace("\\", "/").lstrip("/")).parts
    if ".." in parts:
        raise UserError(f"{archive}: expected paths inside the archive, found {excerpt(name)}")
    return folder.joinpath(*parts)


def _tar(file: IO[bytes]) -> Iterator[_Member]:
    with tarfile.open(fileobj=file) as tar:
        for member in tar:
            opener = partial(tar.extractfile, member) if member.isreg() else None
            yield member.name, member.size, opener


def _zip(file: IO[bytes]) -> Iterator[_Member]:
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            folder = member.filename.endswith(("/", "\\"))
            plain = not folder and not stat.S_ISLNK(member.external_attr >> 16)
            yield (
                member.filename,
                member.file_size,
                partial(archive.open, member) if plain else None,
            )
