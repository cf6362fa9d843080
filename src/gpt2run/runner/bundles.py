"""Gets a bundle for any source: the source itself if it is one, else a conversion in the cache."""

import hashlib
import os
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from gpt2run.backend.convert import convert
from gpt2run.backend.device import Device
from gpt2run.errors import UserError
from gpt2run.host.folders import scratch_folder, writable_folder
from gpt2run.models.bundle.layout import Precision
from gpt2run.models.bundle.reader import Bundle, is_bundle
from gpt2run.models.bundle.writer import staged
from gpt2run.models.formats.checkpoint import Checkpoint, open_checkpoint
from gpt2run.models.memory import MemoryBudget, conversion_bytes
from gpt2run.models.sources import resolve
from gpt2run.settings import Settings


@contextmanager
def opened(path: Path, cache_dir: Path) -> Iterator[Checkpoint | Bundle]:
    """The model in what `sources.fetch` gave. What had to be unpacked goes afterwards."""
    with scratch_folder(cache_dir) as scratch:
        model = resolve.unpacked(path, scratch)
        yield Bundle(model) if is_bundle(model) else open_checkpoint(model, scratch)


def require_precision(bundle: Bundle, wanted: str) -> Bundle:
    if wanted in ("auto", bundle.precision):
        return bundle
    source = shlex.quote(str(bundle.folder)) if bundle.precision == "float32" else "CHECKPOINT"
    raise UserError(
        f"this bundle of {bundle.manifest.source} holds {bundle.precision}, not {wanted}. Leave "
        f"--precision out, or run: gpt2run prepare {source} --precision {wanted} --out DIR"
    )


def describe(path: Path, checkpoint: Checkpoint) -> str:
    """`run1 (model-1000)`. A folder in the hub's cache goes by its repository's name."""
    path = path.absolute()
    repository = path.parent.parent.name
    name = repository[8:].replace("--", "/") if repository.startswith("models--") else path.name
    return f"{name} ({checkpoint.label})"


@dataclass(frozen=True)
class Bundles:
    settings: Settings
    device: Device
    room: MemoryBudget  # on the host

    def obtain(self, source: str) -> Bundle:
        def check_room(size: int) -> None:
            if "K_SERVICE" in os.environ and "KUBERNETES_SERVICE_HOST" not in os.environ:
                self.room.require(size, f"on Cloud Run files live in memory, so {source}")

        with resolve.fetched(source, self.settings.cache_dir, check_room) as path:
            if is_bundle(path):
                return require_precision(Bundle(path), self.settings.precision)
            convert_to = self._passing if source.startswith("gs://") else self._cached
            precision = self.device.conversion_precision()
            bundle = convert_to(path, precision)
            if precision == "int8" and self.device.harmed_by_int8(bundle.manifest):
                bundle.close()
                bundle = convert_to(path, "float32")
            return bundle

    def _cached(self, path: Path, precision: Precision) -> Bundle:
        cache = writable_folder(self.settings.cache_dir / "bundles")
        key = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16]
        version = f"{key}-{resolve.stamp(path)}"
        folder = cache / f"{version}-{precision}"
        try:
            return Bundle(folder)
        except UserError:
            shutil.rmtree(folder, ignore_errors=True)  # absent, damaged or of a later format
        for outdated in cache.glob(f"{key}-*"):
            if not outdated.name.startswith(version):
                shutil.rmtree(outdated, ignore_errors=True)
        return self._convert(path, precision, folder)

    def _passing(self, path: Path, precision: Precision) -> Bundle:
        """A bundle whose files go when it is closed."""
        with scratch_folder(self.settings.cache_dir) as scratch:
            return self._convert(path, precision, scratch / "bundle")

    def _convert(self, path: Path, precision: Precision, folder: Path) -> Bundle:
        device = self.device
        with opened(path, self.settings.cache_dir) as model:
            if isinstance(model, Bundle):  # it came in an archive
                return require_precision(model, self.settings.precision)
            needed = conversion_bytes(model.shape)
            self.room.require(needed, "converting the model", "serve a prepared bundle, or ")
            with staged(folder) as stage:
                native = device.open if precision == "int8" and device.kernels else None
                convert(model, stage, precision, describe(path, model), native)
        return Bundle(folder)
