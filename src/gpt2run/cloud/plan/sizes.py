"""A model's sizes, from its name or from what its files say. No weights are loaded."""

import json
import lzma
import tarfile
import tempfile
import zipfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from gpt2run.console.wording import excerpt
from gpt2run.errors import UserError
from gpt2run.host.decoding import decode_text
from gpt2run.host.folders import expand_home
from gpt2run.models.bundle.layout import weights_bytes
from gpt2run.models.bundle.reader import BundleManifest, is_bundle, read_manifest
from gpt2run.models.bundle.screen import screen_bytes
from gpt2run.models.filenames import MANIFEST, NANOGPT_FILE, WEIGHT_FILES, step_of
from gpt2run.models.formats.config import read_shape
from gpt2run.models.formats.nanogpt import read_nanogpt
from gpt2run.models.formats.transformers_export import read_transformers_export
from gpt2run.models.precision import Precision, choose_precision
from gpt2run.models.rule_files import bundled_rule_files, read_rule_files, template_among
from gpt2run.models.shape import Shape
from gpt2run.models.sources import archive, local, resolve
from gpt2run.models.text_files import broken, read_json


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
    length: int | None = None  # the most new tokens that its own template allows

    @property
    def name(self) -> str:
        millions = self.shape.parameters / 1e6
        return f"{millions:.0f}M" if millions >= 10 else f"{millions:.2g}M"

    def precision(self, gpu: bool) -> Precision:
        """What the server would choose."""
        return choose_precision("auto", gpu, self.stored, self.kl)


def bundle_bytes(shape: Shape, precision: Precision) -> int:
    """What a cold start reads or downloads."""
    return weights_bytes(shape, precision) + screen_bytes(shape) * (precision == "int8")


def _size_called(source: str) -> str | None:
    name = source.strip().lower().removeprefix("openai-community/").partition("@")[0]
    return next((size for size, names in _NAMES.items() if name in names), None)


def source_to_deploy(source: str) -> str:
    """What `gpt2run deploy` takes for it: a size stands for OpenAI's own model."""
    if size := _size_called(source):
        return source if "@" in source else f"openai-community/{_NAMES[size][-1]}"
    path = expand_home(source)
    return str(path.parent if path.suffix.lower() == ".json" else path)


def find_model(source: str) -> PlannedModel:
    if size := _size_called(source):
        return PlannedModel(SIZES[size])
    try:
        on_disk = bool(source.strip()) and any(
            expand_home(source + e).exists() for e in ("", ".index")
        )
    except (OSError, RuntimeError, ValueError):
        on_disk = False
    if not on_disk:
        raise UserError(
            f"{excerpt(source)} is neither a size nor a checkpoint on this disk, and `plan` "
            f"downloads nothing; {_ADVICE}"
        )
    path = expand_home(source)
    if path.is_file() and path.suffix.lower() == ".json" and path.name != MANIFEST:
        return _from_config(read_json(path, "a model's sizes"), str(path))
    if not (path.is_dir() and any((path / config).is_file() for config in CONFIGS)):
        path = resolve.find_local(source) or path
    if path.is_file() and not step_of(path.name):
        return _from_archive(path)
    return replace(_from_folder(path), length=_template_length(path))


def _template_length(path: Path) -> int | None:
    folder = path if path.is_dir() else path.parent
    if is_bundle(folder):
        files = bundled_rule_files(folder, read_manifest(folder).files)
    else:
        files = read_rule_files(folder)
    template = template_among(files, folder.name)
    return template.length if template else None


def _from_folder(path: Path) -> PlannedModel:
    folder = path if path.is_dir() else path.parent
    if is_bundle(folder):
        manifest = read_manifest(folder)
        return PlannedModel(manifest.shape, manifest.precision, manifest.kl)
    base = local.adapter_base(folder) or folder
    if isinstance(base, str):
        if size := _size_called(base):
            return PlannedModel(SIZES[size])
        raise UserError(
            f"{folder} is an adapter for {excerpt(base)}, which is not on this disk, and `plan` "
            f"downloads nothing; {_ADVICE}"
        )
    weights = next((name for name in WEIGHT_FILES if (base / name).exists()), None)
    if weights == NANOGPT_FILE:
        return _from_config(read_nanogpt(base / weights).config, str(base / weights))
    for config in (base / name for name in CONFIGS):
        if config.is_file():
            return _from_config(read_json(config, "a model's sizes"), str(config))
    if weights:
        return _from_tensors(base)
    raise UserError(f"{base} has no hparams.json or config.json; {_ADVICE}")


def _from_tensors(folder: Path) -> PlannedModel:
    tensors = read_transformers_export(folder).tensors
    try:
        (n_vocab, n_embd), (n_ctx, _) = tensors["wte"].dimensions, tensors["wpe"].dimensions
    except (KeyError, ValueError):
        raise broken(folder, "a config.json, or GPT-2's tensors wte and wpe", "neither") from None
    n_layer = sum(name.endswith("/ln_1/g") for name in tensors)
    sizes = {"n_vocab": n_vocab, "n_embd": n_embd, "n_ctx": n_ctx, "n_layer": n_layer}
    return _from_config(sizes, str(folder / "config.json"))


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
    # nanoGPT and adapters give their sizes in other ways, which need the files on a disk.
    with tempfile.TemporaryDirectory() as scratch:
        archive.unpack(path, unpacked := Path(scratch) / path.name)
        try:
            return _from_folder(local.find(unpacked) or unpacked)
        except UserError as error:
            raise UserError(str(error).replace(str(unpacked), str(path))) from None


def _configs_in(path: Path) -> dict[str, bytes]:
    def wanted(name: str, size: int) -> bool:
        return PurePosixPath(name).name in CONFIGS and size <= LARGEST_CONFIG_BYTES

    if not tarfile.is_tarfile(path):
        with zipfile.ZipFile(path) as zipped:
            names = {each.filename.replace("\\", "/"): each for each in zipped.infolist()}
            return {n: zipped.read(each) for n, each in names.items() if wanted(n, each.file_size)}
    with tarfile.open(path) as tar:
        members = (each for each in tar if each.isreg() and wanted(each.name, each.size))
        return {each.name: file.read() for each in members if (file := tar.extractfile(each))}
