"""The models that a server may load, and the opening and closing of each."""

import contextlib
import ctypes
import gc
import hashlib
import threading
import time
from dataclasses import dataclass, replace

from gpt2run.backend.base import SessionBackend
from gpt2run.backend.device import Device
from gpt2run.console.wording import size_text
from gpt2run.engine.types import ModelCard
from gpt2run.errors import UserError
from gpt2run.host import machine
from gpt2run.models.bundle.layout import Precision
from gpt2run.models.bundle.reader import Bundle
from gpt2run.models.memory import MemoryBudget, context_bytes, resident_bytes
from gpt2run.runner.bundles import Bundles
from gpt2run.settings import Settings

VOCABULARIES_KEPT = 8


@dataclass(frozen=True)
class Entry:
    card: ModelCard
    compute_precision: Precision
    fingerprint: str
    vocabulary_key: str  # equal for models whose tokenizers are


class Catalogue:
    """Making one loads the first model. The others are not touched until they are asked for."""

    def __init__(self, sources: dict[str, str], settings: Settings, host: MemoryBudget) -> None:
        self.sources = sources
        self.default = next(iter(sources))
        self.entries: dict[str, Entry] = {}
        self.vocabularies: dict[str, bytes] = {}  # the latest few, by key
        self._device = Device(settings)
        self._bundles = Bundles(settings, self._device, host)
        self._lock = threading.Lock()
        self._spare: dict[str, Bundle] = {}  # the last one inspected, which is often loaded next

        bundle = self._bundles.obtain(sources[self.default])
        room, compute_precision = (
            self._device.room(host),
            self._device.compute_precision(bundle.manifest),
        )
        weights, slot = (
            resident_bytes(bundle.shape, compute_precision),
            context_bytes(bundle.shape, compute_precision),
        )
        asked = settings.weights_cache if len(sources) > 1 else None
        # Native caches share the slots' memory among all models. A portable one is its model's own.
        self._shared_slot_bytes = slot if compute_precision == "int8" else 0
        self.max_batch = room.max_batch(
            max(weights, asked or 0) if compute_precision == "int8" else weights,
            slot,
            settings.max_batch,
        )
        shared = self.max_batch * self._shared_slot_bytes
        self.budget_bytes = asked or room.free - shared
        room.require(self.budget_bytes + shared, "the weights cache", "lower --weights-cache, or ")

        self._enter(self.default, bundle, compute_precision)
        started_at = time.monotonic()
        self._first = [self.open(self.default)]
        self.first_load_s = time.monotonic() - started_at
        self.facts = {
            "model": self.default,
            "source": bundle.manifest.source,
            "fingerprint": bundle.manifest.fingerprint,
            "parameters": bundle.shape.parameters,
            **self._device.facts(compute_precision),
            "max_batch": self.max_batch,
        }

    def take_first(self) -> SessionBackend:
        """The first model's backend, once: a reference kept here would outlive its eviction."""
        return self._first.pop()

    def inspect(self, name: str) -> Entry:
        """Fetches and converts the model if need be, which may take minutes."""
        bundle = self._obtain(name)
        return self._enter(name, bundle, self._device.compute_precision(bundle.manifest))

    def open(self, name: str) -> SessionBackend:
        """A warm backend for a model that has been inspected."""
        backend = self._device.open(
            self._obtain(name), self.max_batch, self.entries[name].compute_precision
        )
        try:
            backend.warm_up()
        except BaseException:
            backend.close()
            raise
        return backend

    def _obtain(self, name: str) -> Bundle:
        with self._lock:
            spare = self._spare.pop(name, None)
        # What a download or a conversion needs must fit beside the models that are loaded.
        bundles = replace(self._bundles, room=self._bundles.room.with_runner(machine.own_memory()))
        bundle = spare or bundles.obtain(self.sources[name])
        if name in self.entries and bundle.manifest.fingerprint != self.entries[name].fingerprint:
            bundle.close()
            raise UserError(f"{self.sources[name]} has changed since it was first read; restart")
        return bundle

    def _enter(self, name: str, bundle: Bundle, compute_precision: Precision) -> Entry:
        shape = bundle.shape
        shared = self._shared_slot_bytes if compute_precision == "int8" else 0
        own_cache = self.max_batch * max(0, context_bytes(shape, compute_precision) - shared)
        size = resident_bytes(shape, compute_precision) + own_cache
        if size > self.budget_bytes:
            bundle.close()
            cache = f" ({size_text(own_cache)} of it for --max-batch windows)" if own_cache else ""
            raise UserError(
                f"{name} needs {size_text(size)}{cache}, and --weights-cache is "
                f"{size_text(self.budget_bytes)}"
            )
        chunk = self._device.prefill_chunk(compute_precision)
        card = ModelCard(name, shape.n_vocab, shape.n_ctx, shape.end_id, chunk, size)
        key = hashlib.sha256(bundle.vocabulary_json).hexdigest()
        with self._lock:
            others = [pair for pair in self.vocabularies.items() if pair[0] != key]
            self.vocabularies = dict([*others, (key, bundle.vocabulary_json)][-VOCABULARIES_KEPT:])
            self.entries[name] = Entry(card, compute_precision, bundle.manifest.fingerprint, key)
            for unused in self._spare.values():
                unused.close()
            self._spare = {name: bundle}
        return self.entries[name]


def return_freed_memory() -> None:
    """A closed session's graph is full of cycles, and glibc keeps what is freed unless asked."""
    gc.collect()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
