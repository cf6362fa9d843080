"""Writes a bundle tensor by tensor."""

import hashlib
import os
import re
import shutil
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from gpt2run.console.progress import progress
from gpt2run.errors import UserError
from gpt2run.models.bundle.layout import Place, is_rotated, layout, weights_bytes
from gpt2run.models.bundle.quantise import Calibration, balance_head, balance_keys, quantise
from gpt2run.models.bundle.reader import (
    FILE_NAME,
    FORMAT_VERSION,
    Bundle,
    BundleManifest,
    checksum,
    is_bundle,
    names_listed_in,
)
from gpt2run.models.bundle.screen import screen_arrays, screen_bytes
from gpt2run.models.filenames import BUNDLE_FILES, MANIFEST, SCREEN, VOCABULARY, WEIGHTS
from gpt2run.models.formats.stored import Checkpoint
from gpt2run.models.precision import Precision
from gpt2run.models.shape import Floats


def require_replaceable(out: Path) -> None:
    """Only nothing, an empty folder or a bundle may stand where a bundle is written."""
    if not out.exists():
        return
    if out.is_dir():
        own = names_listed_in((out / MANIFEST).read_bytes()) if is_bundle(out) else ()
        others = sorted(f.name for f in out.iterdir() if f.name not in (*own, ".DS_Store"))
        if not others:
            return
        raise UserError(
            f"{out} holds {others[0]}, which is no part of a bundle, so it was left alone. "
            f"Name a new folder, such as {out / 'bundle'}."
        )
    raise UserError(f"{out} is a file, so it was left alone. Name a new folder.")


def write_bundle(
    folder: Path,
    checkpoint: Checkpoint,
    precision: Precision,
    calibration: Calibration | None,
    source: str,
) -> BundleManifest:
    """It needs a calibration below float32."""
    shape = checkpoint.shape
    places, rotated = layout(shape, precision), is_rotated(shape)
    vocabulary = msgspec.json.encode(checkpoint.vocabulary)
    identity = msgspec.json.encode(checkpoint.vocabulary.identity())
    fingerprint = hashlib.sha256(msgspec.json.encode(shape) + identity)
    with (
        (folder / WEIGHTS).open("wb") as file,
        progress(f"Converting to {precision}", shape.parameters) as advance,
    ):
        for name in shape.tensors():
            tensor = checkpoint.read(name)
            fingerprint.update(tensor.data)
            if name in places:
                _write_tensor(file, places, name, tensor, rotated)
            advance(tensor.size)
        for name, tensor in _balanced(checkpoint, calibration).items() if calibration else ():
            if name in places:
                _write_tensor(file, places, name, tensor, rotated)
        file.truncate(weights_bytes(shape, precision))
        _sync(file)
    _write_file(folder / VOCABULARY, vocabulary)
    manifest = BundleManifest(
        version=FORMAT_VERSION,
        architecture=shape.architecture,
        precision=precision,
        shape=shape,
        source=source.encode(errors="replace").decode(),
        fingerprint=fingerprint.hexdigest(),
        weights=checksum(folder / WEIGHTS),
        vocabulary=checksum(folder / VOCABULARY),
        more_end_ids=tuple(checkpoint.vocabulary.more_end_ids),
    )
    write_manifest(folder, manifest)
    if precision == "int8" and screen_bytes(shape):
        strips, scale = (
            np.memmap(folder / WEIGHTS, place.dtype, "r", place.offset, place.dimensions)
            for place in (places["head/w"], places["head/w/scale"])
        )
        arrays = screen_arrays(np.asarray(strips), np.asarray(scale), rotated)
        manifest = add_file(folder, manifest, SCREEN, b"".join(each.data for each in arrays))
    for name, data in checkpoint.files.items():
        manifest = add_file(folder, manifest, name, data)
    return manifest


def balanced_head(checkpoint: Checkpoint, calibration: Calibration) -> dict[str, Floats]:
    shape, read = checkpoint.shape, checkpoint.read
    gain = read("ln_f/g")
    shift = np.zeros_like(gain) if shape.is_llama else read("ln_f/b")
    return balance_head(read(shape.output_table), gain, shift, calibration.hidden)


def _balanced(checkpoint: Checkpoint, calibration: Calibration) -> dict[str, Floats]:
    tensors = balanced_head(checkpoint, calibration)
    for layer, keys in enumerate(calibration.keys):
        tensors |= {f"h{layer}/attn/{name}": each for name, each in balance_keys(keys).items()}
    return tensors


def rewrite_bundle(folder: Path, earlier: Bundle, checkpoint: Checkpoint) -> None:
    """For a checkpoint whose weights and tokens are those of an earlier bundle on the same disk."""
    kept = {name: each for name, each in earlier.manifest.files.items() if name == SCREEN}
    for name in (WEIGHTS, *kept):
        try:
            os.link(earlier.folder / name, folder / name)
        except OSError:  # Some file systems have no links.
            shutil.copyfile(earlier.folder / name, folder / name)
    _write_file(folder / VOCABULARY, msgspec.json.encode(checkpoint.vocabulary))
    vocabulary = checksum(folder / VOCABULARY)
    manifest = msgspec.structs.replace(earlier.manifest, vocabulary=vocabulary, files=kept)
    write_manifest(folder, manifest)
    for name, data in checkpoint.files.items():
        manifest = add_file(folder, manifest, name, data)


def add_file(
    folder: Path, manifest: BundleManifest, name: str, data: bytes | memoryview
) -> BundleManifest:
    """Writes a further file into a bundle that is being made, and lists it in its manifest."""
    if name in BUNDLE_FILES or not re.match(FILE_NAME, name):
        raise UserError(
            f"a bundle cannot hold a further file named {name!r}; use letters, digits, dots and "
            "hyphens, and a name that the bundle does not use itself"
        )
    _write_file(folder / name, data)
    files = manifest.files | {name: checksum(folder / name)}
    manifest = msgspec.structs.replace(manifest, version=FORMAT_VERSION, files=files)
    write_manifest(folder, manifest)
    return manifest


def write_manifest(folder: Path, manifest: BundleManifest) -> None:
    _write_file(folder / MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")


def _write_tensor(
    file: IO[bytes], places: dict[str, Place], name: str, tensor: Floats, rotated: bool
) -> None:
    """Padding is whatever is skipped, which reads as zeros."""
    arrays: dict[str, NDArray[Any]] = {name: tensor}
    if places[name].dtype == "u1":
        arrays[name], arrays[f"{name}/scale"] = quantise(tensor, rotated)
    elif places[name].dtype == "<f2" and max(tensor.max(), -tensor.min()) > 65504:
        raise UserError(f"{name} has weights too large for float16; use --precision float32")
    for each, array in arrays.items():
        file.seek(places[each].offset)
        file.write(np.ascontiguousarray(array, places[each].dtype).data)


def _write_file(path: Path, data: bytes | memoryview) -> None:
    with path.open("wb") as file:
        file.write(data)
        _sync(file)


def _sync(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())
