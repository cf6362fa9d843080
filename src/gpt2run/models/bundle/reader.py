"""A bundle: a model that is ready to be mapped into memory. docs/bundles.md gives the format."""

import ctypes
import mmap
import shlex
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

import google_crc32c
import msgspec

from gpt2run.errors import UserError
from gpt2run.models.bundle.layout import layout, logical_tensors, weights_bytes
from gpt2run.models.filenames import MANIFEST, VOCABULARY, WEIGHTS
from gpt2run.models.files import broken, read_json
from gpt2run.models.precision import Precision, Wanted
from gpt2run.models.shape import Shape
from gpt2run.text.vocabulary import Vocabulary

FORMAT_VERSION = 1


class Checksum(msgspec.Struct, frozen=True):
    bytes: int
    crc32c: str


class BundleManifest(msgspec.Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    precision: Precision
    shape: Shape
    source: str  # for people to read
    fingerprint: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]
    kl: float | None = None  # of int8 from float32, if it was measured
    weights: Checksum
    vocabulary: Checksum


def is_bundle(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def checksum(path: Path) -> Checksum:
    crc = size = 0
    with path.open("rb") as file:
        while piece := file.read(2**18):
            crc, size = google_crc32c.extend(crc, piece), size + len(piece)
    return Checksum(size, f"{crc:08x}")


def read_manifest(folder: Path) -> BundleManifest:
    path, expected = folder / MANIFEST, "a bundle's manifest"
    fields = read_json(path, expected)
    version = fields.get("version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this gpt2run reads up to {FORMAT_VERSION}. "
            "Upgrade gpt2run."
        )
    try:
        manifest = msgspec.convert(fields, BundleManifest)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise broken(path, expected, f"something else ({error})") from None
    size = weights_bytes(manifest.shape, manifest.precision)
    if size != manifest.weights.bytes:
        raise broken(path, f"sizes that give {manifest.weights.bytes:,} bytes", f"{size:,}")
    return manifest


class Bundle:
    """An open bundle whose files match their checksums. It outlives the removal of its folder."""

    def __init__(self, folder: Path, written_here: bool = False) -> None:
        """`written_here` says that this instance wrote the files, and not its image's build."""
        self.folder, self.written_here = folder, written_here
        self.manifest = read_manifest(folder)
        self.shape, self.precision = self.manifest.shape, self.manifest.precision
        self.places = layout(self.shape, self.precision)
        self.tensors = logical_tensors(self.shape, self.precision)
        _verify(folder / WEIGHTS, self.manifest.weights)
        _verify(folder / VOCABULARY, self.manifest.vocabulary)
        self.vocabulary_json = (folder / VOCABULARY).read_bytes()
        self.file = (folder / WEIGHTS).open("rb")
        # Nothing writes to it, but ctypes gives the address only of what may be written.
        self.memory = mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_COPY)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return msgspec.json.decode(self.vocabulary_json, type=Vocabulary)

    def address(self, name: str) -> int:
        """Of an array in the mapping, for the native ops."""
        return ctypes.addressof(ctypes.c_char.from_buffer(self.memory, self.places[name].offset))

    def require_precision(self, wanted: Wanted) -> "Bundle":
        if wanted in ("auto", self.precision):
            return self
        self.close()
        source = shlex.quote(str(self.folder)) if self.precision == "float32" else "CHECKPOINT"
        raise UserError(
            f"this bundle of {self.manifest.source} holds {self.precision}, not {wanted}. Leave "
            f"--precision out, or run: gpt2run prepare {source} --precision {wanted} --out DIR"
        )

    def close(self) -> None:
        """The mapping itself goes with the last view of it."""
        self.file.close()
        self.memory.madvise(mmap.MADV_DONTNEED)


def _verify(path: Path, expected: Checksum) -> None:
    try:
        size = path.stat().st_size
        if size != expected.bytes:
            raise broken(path, f"{expected.bytes:,} bytes", f"{size:,}; copy the bundle again")
        found = checksum(path)
    except OSError as error:
        raise UserError(f"{path}: the bundle needs this file, but: {error.strerror}") from None
    if found != expected:
        raise broken(path, f"CRC32C {expected.crc32c}", f"{found.crc32c}; copy the bundle again")
