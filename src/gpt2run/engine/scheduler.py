"""Decides which sequences hold the slots, and what each step feeds them."""

import math
from typing import NamedTuple, TypeVar

from gpt2run.engine.kv_budget import KvBudget
from gpt2run.engine.residency import Load, Residency
from gpt2run.engine.sequence import Sequence, SequenceGroup

T = TypeVar("T")
Step = list[tuple[Sequence, int]]  # each sequence, with the number of tokens to feed it


class Round(NamedTuple):
    steps: dict[str, Step]  # one for each model that has a sequence running
    load: Load | None


class Scheduler:
    """Continuous batching: sequences join and leave between steps, and none is ever pre-empted."""

    def __init__(self, max_batch: int, residency: Residency, kv_bytes: float = math.inf) -> None:
        self.max_batch = max_batch
        self.kv = KvBudget(max_batch, kv_bytes)
        self.residency = residency
        self.running: list[Sequence] = []  # in order of starting
        self.waiting: dict[SequenceGroup, list[Sequence]] = {}  # in order of arrival

    @property
    def waiting_count(self) -> int:
        return sum(map(len, self.waiting.values()))

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def groups(self) -> list[SequenceGroup]:
        return list(dict.fromkeys([*(each.group for each in self.running), *self.waiting]))

    def add(self, group: SequenceGroup) -> None:
        self.waiting[group] = list(group.sequences)

    def remove(self, sequence: Sequence) -> None:
        group = sequence.group
        if sequence.slot is None:
            self._leave_queue(sequence)
        else:
            self.running.remove(sequence)
            group.running -= 1
            self.kv.free(sequence.slot)
        group.unfinished -= 1
        if not group.unfinished:
            self.residency.leave(group)

    def plan(self) -> Round:
        """A token for each sequence that is generating, and up to a chunk of the oldest prompts."""
        load = self.residency.pin(self.waiting)
        for name in load.evict if load else ():
            self.kv.forget(name)
        self._fill_slots()
        steps: dict[str, Step] = {}
        chunk_left: dict[str, int] = {}
        for sequence in self.running:
            model, count = sequence.group.model, 1
            if sequence.uncached > 1:
                left = chunk_left.get(model.name, model.prefill_chunk)
                count = min(sequence.uncached, left)
                chunk_left[model.name] = left - count
            if count:
                steps.setdefault(model.name, []).append((sequence, count))
        return Round(steps, load)

    def clone(self) -> "Scheduler":
        """A copy whose counts can be run forward without touching these."""
        groups = {group: _shallow(group) for group in self.groups()}

        def twin_of(sequence: Sequence) -> Sequence:
            twin = _shallow(sequence)
            twin.group, twin.token_ids = groups[sequence.group], sequence.token_ids.copy()
            return twin

        twin = Scheduler(self.max_batch, self.residency.clone())
        twin.running = list(map(twin_of, self.running))
        twin.waiting = {groups[t]: list(map(twin_of, queue)) for t, queue in self.waiting.items()}
        twin.kv = self.kv.clone()
        return twin

    def _fill_slots(self) -> None:
        """The job that holds the fewest slots goes next, and the oldest among equals.

        So a job of many samples cannot keep others out, and length plays no part in the order.
        """
        resident = self.residency.resident
        while len(self.running) < self.max_batch:
            group = None
            for each in self.waiting:
                ready = each.pinned and each.model.name in resident
                if ready and (group is None or each.running < group.running):
                    group = each
                    if not each.running:
                        break
            if group is None:
                return
            sequence = self.waiting[group][0]
            if not self.kv.fits(group.model, sequence.max_length):
                return  # no shorter one may overtake it, or it could wait for ever
            self._leave_queue(sequence)
            sequence.slot = self.kv.reserve(group.model, sequence.max_length)
            group.running += 1
            self.running.append(sequence)

    def _leave_queue(self, sequence: Sequence) -> None:
        queue = self.waiting[sequence.group]
        queue.remove(sequence)
        if not queue:
            del self.waiting[sequence.group]


def _shallow(original: T) -> T:
    """`copy.copy`, at a fifth of its cost."""
    twin = object.__new__(type(original))
    twin.__dict__.update(original.__dict__)
    return twin
