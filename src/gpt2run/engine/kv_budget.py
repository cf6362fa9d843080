"""The slots of the KV cache and the memory behind them, which all models share."""

import heapq
import math
from typing import NamedTuple

from gpt2run.engine.types import KV_BLOCK, ModelCard, kv_blocks


class Release(NamedTuple):
    """Memory that a model's backend must give back before the next step."""

    model: str
    slot: int
    keep_tokens: int


class _Held(NamedTuple):
    model: ModelCard
    blocks: int

    @property
    def size_bytes(self) -> int:
        return self.blocks * self.model.kv_block_bytes


class KvBudget:
    """A sequence reserves its prompt and its whole length when it starts, so it can always finish.

    A slot keeps its pages afterwards, since fresh ones are slow to touch. They count against the
    budget, and are the first to go.
    """

    def __init__(self, slots: int, budget_bytes: float = math.inf) -> None:
        self.budget_bytes, self.reserved_bytes = budget_bytes, 0
        self._free = list(range(slots))  # a heap: low slots keep fewer pages resident
        self._reserved: dict[int, _Held] = {}
        self._resident: dict[int, _Held] = {}  # the most that each slot may have touched
        self._releases: list[Release] = []

    def fits(self, model: ModelCard, tokens: int) -> bool:
        size = kv_blocks(tokens) * model.kv_block_bytes
        return bool(self._free) and self.reserved_bytes + size <= self.budget_bytes

    def reserve(self, model: ModelCard, tokens: int) -> int:
        """A slot for a sequence that `fits`."""
        slot, wanted = heapq.heappop(self._free), _Held(model, kv_blocks(tokens))
        self._reserved[slot] = wanted
        self.reserved_bytes += wanted.size_bytes
        before = self._resident.get(slot)
        if before and before.model.name != model.name:
            self._trim(slot, 0)
        elif before and before.blocks >= wanted.blocks:
            return slot
        self._resident[slot] = wanted
        self._keep_within_budget()
        return slot

    def free(self, slot: int) -> None:
        self.reserved_bytes -= self._reserved.pop(slot).size_bytes
        heapq.heappush(self._free, slot)

    def forget(self, name: str) -> None:
        """The model was closed, and its pages went with it."""
        self._resident = {s: held for s, held in self._resident.items() if held.model.name != name}

    def take_releases(self) -> list[Release]:
        releases, self._releases = self._releases, []
        return releases

    def clone(self) -> "KvBudget":
        """With the reservations only, which are all that decides when a sequence starts."""
        twin = KvBudget(0, self.budget_bytes)
        twin._free, twin._reserved = self._free.copy(), self._reserved.copy()
        twin.reserved_bytes = self.reserved_bytes
        return twin

    def _keep_within_budget(self) -> None:
        excess = sum(held.size_bytes for held in self._resident.values()) - self.budget_bytes
        if excess <= 0:
            return
        for slot in sorted(self._resident, key=lambda slot: (slot in self._reserved, -slot)):
            held, reserved = self._resident[slot], self._reserved.get(slot)
            needed = reserved.blocks if reserved else 0
            if excess > 0 and held.blocks > needed:
                excess -= (held.blocks - needed) * held.model.kv_block_bytes
                self._trim(slot, needed)

    def _trim(self, slot: int, blocks: int) -> None:
        held = self._resident.pop(slot)
        self._releases.append(Release(held.model.name, slot, blocks * KV_BLOCK))
        if blocks:
            self._resident[slot] = held._replace(blocks=blocks)
