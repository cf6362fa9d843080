"""Makes a bundle where the user wants it."""

import shutil
from pathlib import Path

from gpt2run.backend.convert import convert
from gpt2run.backend.device import Device
from gpt2run.models.bundle.reader import FILES, Bundle, BundleManifest
from gpt2run.models.bundle.writer import staged
from gpt2run.models.sources import resolve
from gpt2run.runner.bundles import describe, opened, require_precision
from gpt2run.settings import Settings


def prepare(source: str, out: Path, settings: Settings) -> BundleManifest:
    """A bundle may be for another machine, so `auto` means int8 whatever this one has."""
    precision = "int8" if settings.precision == "auto" else settings.precision
    with (
        staged(out) as stage,
        resolve.fetched(source, settings.cache_dir) as path,
        opened(path, settings.cache_dir) as model,
    ):
        if not isinstance(model, Bundle):
            label = describe(path, model)
        elif model.precision == "float32" and settings.precision not in ("auto", "float32"):
            label, model = model.manifest.source, model.as_checkpoint()
        else:
            require_precision(model, settings.precision)
            for name in FILES:
                shutil.copyfile(model.folder / name, stage / name)
            return model.manifest
        device = Device(settings.model_copy(update={"device": "cpu"}))
        native = device.open if precision == "int8" and device.can_measure() else None
        manifest = convert(model, stage, precision, label, native)
        if device.harmed_by_int8(manifest):
            manifest = convert(model, stage, "float32", label, None)
        return manifest
