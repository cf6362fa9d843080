"""A bundle: a model that is ready to be mapped into memory. See docs/reference/formats.md."""

import ctypes
import json
import mmap
import os
import shlex
from functools import cached_property
from pathlib import Path
from typing import Annotated, Final, Literal

import google_crc32c
import msgspec

from gpt2run.errors import UserError
from gpt2run.models.bundle.layout import layout, logical_tensors, weights_bytes
from gpt2run.models.bundle.screen import screen_bytes
from gpt2run.models.filenames import BUNDLE_FILES, MANIFEST, SCREEN, VOCABULARY, WEIGHTS
from gpt2run.models.precision import Precision, Wanted
from gpt2run.models.rule_files import template_paths
from gpt2run.models.shape import SHAPES, Architecture, Shape
from gpt2run.models.text_files import broken, read_json
from gpt2run.text.filenames import NAMED_BY, TEMPLATE_FILE
from gpt2run.text.template import Template
from gpt2run.text.template_file import bundled_template, files_of_template
from gpt2run.text.vocabulary import Vocabulary

FORMAT_VERSION: Final = 3
_TEMPLATE_FILES = (TEMPLATE_FILE, *NAMED_BY)

FILE_NAME = r"^\w[\w. -]{0,200}\Z"
_FileName = Annotated[str, msgspec.Meta(pattern=FILE_NAME)]


class Checksum(msgspec.Struct, frozen=True):
    bytes: int
    crc32c: str


class BundleManifest(msgspec.Struct, frozen=True, kw_only=True):
    version: Literal[1, 2, 3] = 1
    architecture: Architecture = "gpt2"
    precision: Precision
    shape: Shape
    source: str  # for people to read
    fingerprint: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]
    kl: float | None = None  # of int8 from float32, if it was measured
    weights: Checksum
    vocabulary: Checksum
    more_end_ids: tuple[Annotated[int, msgspec.Meta(ge=0)], ...] = ()  # as in the vocabulary
    files: dict[_FileName, Checksum] = {}  # the further files, which a reader need not know

    def __post_init__(self) -> None:
        if any(id >= self.shape.n_vocab for id in self.more_end_ids):
            raise ValueError(f"an end token is not among {self.shape.n_vocab} tokens")
        if not self.files.keys().isdisjoint(BUNDLE_FILES):
            raise ValueError("a further file has the name of one that every bundle has")

    @property
    def end_ids(self) -> tuple[int, ...]:
        return (self.shape.end_id, *self.more_end_ids)

    @property
    def file_names(self) -> tuple[str, ...]:
        return (*BUNDLE_FILES, *self.files)


def is_bundle(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def names_listed_in(manifest_json: bytes) -> tuple[str, ...]:
    """The files of a bundle of any version, as far as a manifest that may be damaged shows them."""
    try:
        further = msgspec.convert(json.loads(manifest_json)["files"], dict[_FileName, object])
    except (ValueError, RecursionError, KeyError, TypeError, msgspec.ValidationError):
        further = {}
    return tuple(dict.fromkeys((*BUNDLE_FILES, *further)))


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
        shape = msgspec.convert(fields["shape"], SHAPES[manifest.architecture])
        manifest = msgspec.structs.replace(manifest, shape=shape)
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
        self.end_ids: tuple[int, ...] = self.manifest.end_ids
        self._verified = _verify(folder / WEIGHTS, self.manifest.weights)
        _verify(folder / VOCABULARY, self.manifest.vocabulary)
        self.vocabulary_json = (folder / VOCABULARY).read_bytes()
        self._further: dict[str, memoryview] = {}
        for name, expected in self.manifest.files.items():
            _verify(folder / name, expected)
            self._further[name] = _map(folder / name) if expected.bytes else memoryview(b"")
        # A template that was put beside the bundle afterwards counts as its own.
        beside = template_paths(folder)
        is_added = beside and TEMPLATE_FILE not in self._further
        self._added = files_of_template(beside[0]) if is_added else {}
        self.screen = self.listed(SCREEN) if self.precision == "int8" else None
        if self.screen is not None and len(self.screen) != screen_bytes(self.shape):
            raise broken(folder / SCREEN, f"{screen_bytes(self.shape):,} bytes", "another size")
        self.file = (folder / WEIGHTS).open("rb")
        # Nothing writes to it, but ctypes gives the address only of what may be written.
        self.memory = mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_COPY)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return msgspec.json.decode(self.vocabulary_json, type=Vocabulary)

    def listed(self, name: str) -> memoryview | None:
        """The checked and mapped contents of a further file, if the manifest lists it."""
        return self._further.get(name)

    def template(self, model: str) -> Template | None:
        listed = {n: bytes(self._further[n]) for n in self._further.keys() & _TEMPLATE_FILES}
        files = self._added or listed
        return bundled_template(files, model) if TEMPLATE_FILE in files else None

    def require_unchanged(self) -> None:
        """Writing into the mapped file changes the model. Replacing or removing it does not."""
        now, then = os.fstat(self.file.fileno()), self._verified
        if (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns):
            raise UserError(
                f"{self.folder / WEIGHTS} was changed in place under a running server. Write the "
                "new bundle to a new folder, and restart the server on that one."
            )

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


def _map(path: Path) -> memoryview:
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))


def _verify(path: Path, expected: Checksum) -> os.stat_result:
    """Gives the file's state from before it was read."""
    try:
        state = path.stat()
        size = state.st_size
        if size != expected.bytes:
            raise broken(path, f"{expected.bytes:,} bytes", f"{size:,}; copy the bundle again")
        found = checksum(path)
    except OSError as error:
        raise UserError(f"{path}: the bundle needs this file, but: {error.strerror}") from None
    if found != expected:
        raise broken(path, f"CRC32C {expected.crc32c}", f"{found.crc32c}; copy the bundle again")
    return state
