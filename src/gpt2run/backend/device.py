"""Chooses the device and the compute precision, and opens a backend on them."""

import functools
import logging

from gpt2run.backend.base import SessionBackend
from gpt2run.backend.native.backend import PREFILL_CHUNKS, Kernels, NativeBackend, load_kernels
from gpt2run.backend.native.build import NativeUnavailable
from gpt2run.backend.portable.backend import Placement, PortableBackend
from gpt2run.errors import UserError
from gpt2run.host import machine, nvidia
from gpt2run.host.tensorflow_import import tf
from gpt2run.models.bundle.layout import Precision
from gpt2run.models.bundle.reader import Bundle, BundleManifest
from gpt2run.models.memory import GPU_WORKSPACE_BYTES, MemoryBudget
from gpt2run.settings import Settings

log = logging.getLogger(__name__)

MOST_KL = 0.01


class Device:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.threads = settings.threads or machine.default_threads()
        if settings.device == "gpu" and settings.precision == "int8":
            raise UserError("int8 runs on a CPU only; with --device gpu use --precision float16")
        wants_gpu = settings.device != "cpu" and settings.precision != "int8"
        self.gpu = wants_gpu and bool(tf.config.list_physical_devices("GPU"))
        if settings.device == "gpu" and not self.gpu:
            raise UserError(
                "--device is gpu, but TensorFlow finds no GPU. `gpt2run doctor` says what is "
                "missing; --device cpu serves without one."
            )
        xla = self.gpu if settings.xla is None else settings.xla
        self._placement = Placement(self.gpu, xla, self.threads, settings.gpu_memory)

    @functools.cached_property
    def kernels(self) -> Kernels | None:
        """None, after saying why, if the native path cannot run and was not insisted on."""
        settings = self._settings
        try:
            return load_kernels(settings.cache_dir, settings.kernels)
        except NativeUnavailable as reason:
            if settings.precision == "int8" or settings.kernels != "auto":
                raise UserError(f"int8 cannot run here: {reason}") from None
            log.warning("using float32, which is slower, because %s", reason)
            return None

    def can_measure(self) -> bool:
        """Whether int8 runs here. Making an int8 bundle for another machine does not need it to."""
        try:
            self.kernels = load_kernels(self._settings.cache_dir, self._settings.kernels)
        except NativeUnavailable as reason:
            log.warning("int8's quality on this model goes unmeasured, because %s", reason)
            return False
        return True

    def conversion_precision(self) -> Precision:
        """What to make of a checkpoint."""
        if self._settings.precision != "auto":
            return self._settings.precision
        return "float16" if self.gpu else "int8" if self.kernels else "float32"

    def harmed_by_int8(self, manifest: BundleManifest) -> bool:
        """Whether `auto` turns this bundle down; if so, it says why."""
        if self._settings.precision != "auto" or (manifest.kl or 0) <= MOST_KL:
            return False
        log.warning(
            "using float32, because int8 moves this model's output by a KL of %.3g, over the limit "
            "of %g. --precision int8 accepts that.",
            manifest.kl,
            MOST_KL,
        )
        return True

    def compute_precision(self, manifest: BundleManifest) -> Precision:
        """A bundle that cannot run as it is stored is widened as it loads."""
        if self._settings.precision != "auto":
            return self._settings.precision
        if self.gpu:
            return "float32" if manifest.precision == "float32" else "float16"
        native = manifest.precision == "int8" and not self.harmed_by_int8(manifest) and self.kernels
        return "int8" if native else "float32"

    def prefill_chunk(self, compute_precision: Precision) -> int:
        if compute_precision == "int8" and self.kernels:
            return PREFILL_CHUNKS[self.kernels.name]
        return self._placement.prefill_chunk

    def open(
        self, bundle: Bundle, slots: int, compute_precision: Precision = "int8"
    ) -> SessionBackend:
        if compute_precision == "int8" and self.kernels:
            return NativeBackend(bundle, slots, self.kernels, self.threads)
        return PortableBackend(bundle, slots, compute_precision, self._placement)

    def room(self, host: MemoryBudget) -> MemoryBudget:
        """The memory that weights and caches live in."""
        if not self.gpu:
            return host
        cards = nvidia.cards()
        limit = self._settings.gpu_memory or (cards[0].memory_bytes if cards else None)
        if limit is None:  # it cannot be asked, so running out is the only check
            limit = 2**60
        return MemoryBudget(limit, GPU_WORKSPACE_BYTES, "the GPU's memory", "raise --gpu-memory")

    def facts(self, compute_precision: Precision) -> dict[str, str | int]:
        facts: dict[str, str | int] = {
            "device": "gpu" if self.gpu else "cpu",
            "precision": compute_precision,
            "kernels": self.kernels.name
            if compute_precision == "int8" and self.kernels
            else "portable",
            "threads": self.threads,
            "hardware": machine.cpu_name(),
        }
        if self.gpu:
            cards = nvidia.cards()
            facts["hardware"] = cards[0].title if cards else "an unnamed GPU"
        return facts
