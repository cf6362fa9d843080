"""A model's sizes, from its name or from its checkpoint's small files. No weights are read."""

import json
import lzma
import tarfile
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from gpt2run.console.wording import excerpt
from gpt2run.errors import UserError
from gpt2run.host.decoding import decode_text
from gpt2run.host.folders import expand_home
from gpt2run.models.bundle.reader import BundleManifest, is_bundle, read_manifest
from gpt2run.models.filenames import MANIFEST, is_archive
from gpt2run.models.files import broken, read_json
from gpt2run.models.formats.config import read_shape
from gpt2run.models.precision import Precision, choose_precision
from gpt2run.models.shape import Shape
from gpt2run.models.sources import resolve


def _gpt2(width: int, layers: int) -> Shape:
    return Shape(50257, 1024, width, width // 64, layers, 4 * width, end_id=50256)


SIZES = {
    "124M": _gpt2(768, 12),
    "355M": _gpt2(1024, 24),
    "774M": _gpt2(1280, 36),
    "1558M": _gpt2(1600, 48),
}
_NAMES = {
    "124M": ("124m", "117m", "small", "gpt2"),
    "355M": ("355m", "345m", "medium", "gpt2-medium"),
    "774M": ("774m", "762m", "large", "gpt2-large"),
    "1558M": ("1558m", "1542m", "1.5b", "xl", "gpt2-xl"),
}
CONFIGS = (MANIFEST, "config.json", "hparams.json")
LARGEST_CONFIG_BYTES = 2**20
_ADVICE = f"give its size instead: {', '.join(SIZES)}"


@dataclass(frozen=True)
class PlannedModel:
    shape: Shape
    stored: Precision | None = None  # a bundle's
    kl: float | None = None

    @property
    def name(self) -> str:
        millions = self.shape.parameters / 1e6
        return f"{millions:.0f}M" if millions >= 10 else f"{millions:.2g}M"

    def precision(self, gpu: bool) -> Precision:
        """What the server would choose."""
        return choose_precision("auto", gpu, self.stored, self.kl)


def find_model(source: str) -> PlannedModel:
    name = source.strip().lower().removeprefix("openai-community/")
    size = next((size for size, names in _NAMES.items() if name in names), None)
    if size:
        return PlannedModel(SIZES[size])
    try:
        local = bool(name) and any(expand_home(source + e).exists() for e in ("", ".index"))
    except (OSError, RuntimeError, ValueError):
        local = False
    if not local:
        raise UserError(
            f"{excerpt(source)} is neither a size nor a checkpoint on this disk, and `plan` "
            f"downloads nothing; {_ADVICE}"
        )
    path = expand_home(source)
    if path.is_file() and path.suffix.lower() == ".json" and path.name != MANIFEST:
        return _from_config(read_json(path, "a model's sizes"), str(path))
    if not (path.is_dir() and any((path / config).is_file() for config in CONFIGS)):
        path = resolve.find_local(source) or path
    if path.is_file() and is_archive(path.name):
        return _from_archive(path)
    folder = path if path.is_dir() else path.parent
    if is_bundle(folder):
        manifest = read_manifest(folder)
        return PlannedModel(manifest.shape, manifest.precision, manifest.kl)
    for config in (folder / name for name in CONFIGS):
        if config.is_file():
            return _from_config(read_json(config, "a model's sizes"), str(config))
    raise UserError(f"{folder} has no hparams.json or config.json; {_ADVICE}")


def _from_config(config: dict[str, Any], place: str) -> PlannedModel:
    return PlannedModel(read_shape(config, place, {}))


def _from_archive(path: Path) -> PlannedModel:
    try:
        found = _configs_in(path)
        for wanted in CONFIGS:
            models = set()
            for name, data in found.items():
                if PurePosixPath(name).name == wanted:
                    fields = dict(json.loads(decode_text(data)))
                    if wanted == MANIFEST:
                        manifest = msgspec.convert(fields, BundleManifest)
                        models.add(PlannedModel(manifest.shape, manifest.precision, manifest.kl))
                    else:
                        models.add(_from_config(fields, f"{path}: {excerpt(name)}"))
            if len(models) > 1:
                raise UserError(f"{path} holds models of several sizes; {_ADVICE}")
            if models:
                return models.pop()
    except (
        *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
        *(EOFError, OSError, RuntimeError, TypeError, ValueError, msgspec.ValidationError),
    ):
        raise broken(path, "a whole tar or zip archive of a model") from None
    raise UserError(f"{path} has no hparams.json or config.json; {_ADVICE}")


def _configs_in(path: Path) -> dict[str, bytes]:
    def wanted(name: str, size: int) -> bool:
        return PurePosixPath(name).name in CONFIGS and size <= LARGEST_CONFIG_BYTES

    if not tarfile.is_tarfile(path):
        with zipfile.ZipFile(path) as archive:
            names = {each.filename.replace("\\", "/"): each for each in archive.infolist()}
            return {n: archive.read(each) for n, each in names.items() if wanted(n, each.file_size)}
    with tarfile.open(path) as tar:
        members = (each for each in tar if each.isreg() and wanted(each.name, each.size))
        return {each.name: file.read() for each in members if (file := tar.extractfile(each))}
