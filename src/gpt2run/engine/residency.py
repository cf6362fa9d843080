"""Memory as a cache of weights: which models are loaded, and which to load or evict next."""

import copy
import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from gpt2run.engine.sequence import SequenceGroup
from gpt2run.engine.types import ModelCard


class Load(NamedTuple):
    model: ModelCard
    evict: list[str]


class Residency:
    """One load runs at a time. A model with a pinned job is never evicted."""

    def __init__(self, budget_bytes: float = math.inf) -> None:
        self.budget_bytes = budget_bytes
        self.resident: dict[str, int] = {}  # name to bytes, least recently used first
        self.loading: ModelCard | None = None
        self._pins: Counter[str] = Counter()

    def pin(self, waiting: Iterable[SequenceGroup]) -> Load | None:
        """Clears the jobs that may go ahead, oldest first, and may begin a load for one.

        When a job's model has no room, later jobs are held back, so that the models in its way
        fall idle and it cannot starve. Jobs for the model that is loading all share that load.
        """
        load, held_back = None, False
        for group in waiting:
            if group.pinned:
                continue
            model = group.model
            if not (model.name in self.resident or self.loading or held_back):
                load = self._make_room(model)
                held_back = load is None
            shares_load = self.loading is not None and self.loading.name == model.name
            if shares_load or (model.name in self.resident and not held_back):
                group.pinned = True
                self._pins[model.name] += 1
        return load

    def loaded(self, model: ModelCard) -> None:
        self.resident[model.name] = model.size_bytes
        self.loading = None

    def leave(self, group: SequenceGroup) -> None:
        name = group.model.name
        if group.pinned:
            self._pins[name] -= 1
            if not self._pins[name]:
                del self._pins[name]
            if name in self.resident:
                self.resident[name] = self.resident.pop(name)

    def clone(self) -> "Residency":
        twin = copy.copy(self)
        twin.resident, twin._pins = self.resident.copy(), self._pins.copy()
        return twin

    def _make_room(self, model: ModelCard) -> Load | None:
        excess = sum(self.resident.values()) + model.size_bytes - self.budget_bytes
        evict = []
        for name, size in self.resident.items():
            if excess > 0 and not self._pins[name]:
                evict.append(name)
                excess -= size
        if excess > 0:
            return None
        for name in evict:
            del self.resident[name]
        self.loading = model
        return Load(model, evict)
