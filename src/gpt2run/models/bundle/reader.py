"""A bundle: a model that is ready to be mapped into memory. docs/bundles.md gives the format."""

import mmap
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import google_crc32c
import msgspec
import numpy as np
from numpy.typing import NDArray

from gpt2run.errors import UserError
from gpt2run.models.bundle.layout import Precision, layout, logical_tensors, weights_bytes
from gpt2run.models.bundle.quantise import dequantise
from gpt2run.models.files import broken, read_json
from gpt2run.models.formats.checkpoint import Checkpoint
from gpt2run.models.formats.tokenizer_files import OWN_FORM
from gpt2run.models.shape import Floats, Shape
from gpt2run.text.vocabulary import Vocabulary

FORMAT_VERSION = 1
MANIFEST, WEIGHTS, VOCABULARY = FILES = ("gpt2run-bundle.json", "weights.bin", OWN_FORM)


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

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        self.shape, self.precision = self.manifest.shape, self.manifest.precision
        self.places = layout(self.shape, self.precision)
        self.tensors = logical_tensors(self.shape, self.precision)
        _verify(folder / WEIGHTS, self.manifest.weights)
        _verify(folder / VOCABULARY, self.manifest.vocabulary)
        self.vocabulary_json = (folder / VOCABULARY).read_bytes()
        self.file = (folder / WEIGHTS).open("rb")
        self._memory = mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return msgspec.json.decode(self.vocabulary_json, type=Vocabulary)

    def array(self, name: str) -> NDArray[Any]:
        """A view of the file, as it is stored."""
        place = self.places[name]
        return np.ndarray(place.dimensions, place.dtype, self._memory, place.offset)

    def tensor(self, name: str) -> NDArray[Any]:
        """A logical tensor as floats of either width, without its padding."""
        array = self.array(name)
        if array.dtype == np.uint8:
            array = dequantise(array, self.array(f"{name}/scale"))
        return array[tuple(map(slice, self.tensors[name]))]

    def as_checkpoint(self) -> Checkpoint:
        """Exactly the source if the precision is float32, and otherwise close to it."""

        def read(name: str) -> Floats:
            return np.array(self.tensor(name), np.float32)

        return Checkpoint(self.shape, self.vocabulary, read, self.manifest.source)

    def close(self) -> None:
        """The mapping itself goes with the last view of it."""
        self.file.close()
        self._memory.madvise(mmap.MADV_DONTNEED)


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
