"""Decides which sequences hold the slots, and what each step feeds them."""

import itertools
import math
from collections import Counter
from typing import NamedTuple

from gpt2run.engine.admission.costs import Costs
from gpt2run.engine.kv_budget import KvBudget
from gpt2run.engine.prefix_cache import PrefixCache
from gpt2run.engine.residency import Load, Residency
from gpt2run.engine.sequence import Sequence, SequenceGroup

SHORT_PROMPT = 32

Step = list[tuple[Sequence, int]]  # each sequence, with the number of tokens to feed it


class Round(NamedTuple):
    steps: dict[str, Step]  # one for each model that has a sequence running
    load: Load | None


class Scheduler:
    """Continuous batching, shared fairly among clients and then among each one's requests."""

    def __init__(
        self,
        max_batch: int,
        residency: Residency,
        costs: Costs,
        kv_bytes: float = math.inf,
    ) -> None:
        self.max_batch = max_batch
        self.kv = KvBudget(max_batch, kv_bytes)
        self.residency, self._costs = residency, costs
        self._cache = PrefixCache(self.kv)
        self.running: list[Sequence] = []  # in order of starting
        self.waiting: dict[SequenceGroup, list[Sequence]] = {}
        self._slots_of: Counter[str] = Counter()  # by client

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
            self._vacate(sequence)
        if not group.running and group not in self.waiting:
            self.residency.leave(group)

    def plan(self) -> Round:
        """A token for each sequence that is generating, and a chunk of prefill for each model."""
        load = self.residency.clear(self.waiting)
        for name in load.evict if load else ():
            self.kv.forget(name)
        self._grow()
        self._fill_slots()
        steps: dict[str, Step] = {}
        prefilling: dict[str, list[Sequence]] = {}
        for sequence in self.running:
            name = sequence.group.model.name
            if sequence.uncached > 1:
                prefilling.setdefault(name, []).append(sequence)
            else:
                steps.setdefault(name, []).append((sequence, 1))
        # Short prompts count too, since the steps will soon be that long in any case.
        soon = sum(each.length <= SHORT_PROMPT for each in itertools.chain(*prefilling.values()))
        streams = sum(map(len, steps.values())) + max(0, soon - 1) if steps else 0
        for name, sequences in prefilling.items():
            first = sequences[0]
            chunk = self._costs.prefill_chunk(
                first.group.model, streams, len(sequences), first.scores_prompt
            )
            steps.setdefault(name, []).extend(_share_prefill(sequences, chunk))
        return Round(steps, load)

    def _grow(self) -> None:
        """An open-ended sequence that outgrows the memory waits, as a new one would."""
        for sequence in [each for each in self.running if each.job.open_ended]:
            assert sequence.slot is not None
            if not self.kv.grow(sequence.slot, sequence.kv_tokens):
                self._pause(sequence)

    def _fill_slots(self) -> None:
        """The request with the smallest share goes next, and the oldest among equals.

        Length plays no part in the order, and nothing overtakes a sequence that waits for memory.
        """
        resident, slots_of = self.residency.resident, self._slots_of
        while ready := [
            group
            for group, queue in self.waiting.items()
            if group.holds_model
            and group.model.name in resident
            and not (group.running and self._awaits_sibling(queue[0]))
        ]:
            group = min(ready, key=lambda g: (slots_of.get(g.client, 0), g.running, g.arrived_at))
            sequence = self.waiting[group][0]
            while len(self.running) >= self.max_batch or not self.kv.fits(
                group.model, sequence.kv_tokens
            ):
                if not self._pause_for(group):
                    return
            self._leave_queue(sequence)
            self._cache.start(sequence, self.running)
            group.running += 1
            slots_of[group.client] += 1
            self.running.append(sequence)

    def _awaits_sibling(self, sequence: Sequence) -> bool:
        """Another sample is reading its prompt, which it can then copy."""
        group, number = sequence.group, sequence.prompt_number
        if not sequence.shares_prompt or group.prompts_read[number] >= sequence.prompt_length:
            return False
        return any(each.group is group and each.prompt_number == number for each in self.running)

    def _pause_for(self, group: SequenceGroup) -> bool:
        """Pauses a sequence of whoever runs at least two more, so no two ever take turns."""
        slots_of, client = self._slots_of, group.client
        least = slots_of.get(client, 0) + 2
        larger = [
            sequence
            for sequence in self.running
            if (
                sequence.group.running >= group.running + 2
                if sequence.group.client == client
                else slots_of[sequence.group.client] >= least
            )
        ]
        if not larger:
            return False
        paused = max(
            reversed(larger), key=lambda s: (slots_of[s.group.client], s.group.running, -s.cached)
        )
        self._pause(paused)
        return True

    def _pause(self, sequence: Sequence) -> None:
        """Its tokens are kept. What the KV cache has lost by its next turn is computed again."""
        self._vacate(sequence)
        sequence.slot, sequence.cached = None, 0
        self.waiting.setdefault(sequence.group, []).insert(0, sequence)

    def _vacate(self, sequence: Sequence) -> None:
        group = sequence.group
        self.running.remove(sequence)
        self._cache.leave(sequence)
        group.running -= 1
        self._slots_of[group.client] -= 1
        if not self._slots_of[group.client]:
            del self._slots_of[group.client]

    def _leave_queue(self, sequence: Sequence) -> None:
        queue = self.waiting[sequence.group]
        queue.remove(sequence)
        if not queue:
            del self.waiting[sequence.group]


def _share_prefill(sequences: list[Sequence], chunk: int) -> Step:
    """Half to the request with the least to read, and the rest to the oldest.

    So a short prompt never waits for a long one, and a long one never starves.
    """
    counts = dict.fromkeys(sequences, 0)
    if len(sequences) > 1:
        unread: Counter[object] = Counter()
        for each in sequences:
            unread[each.group] += each.uncached
            unread[each.group.client] += each.uncached
        lightest = min(sequences, key=lambda s: (unread[s.group.client], unread[s.group]))
        counts[lightest] = min(lightest.uncached, -(-chunk // 2))
        chunk -= counts[lightest]
    for sequence, count in counts.items():
        counts[sequence] += (more := min(sequence.uncached - count, chunk))
        chunk -= more
    return [pair for pair in counts.items() if pair[1]]
