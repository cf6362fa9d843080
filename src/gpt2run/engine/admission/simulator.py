"""Runs a scheduler forward on predicted costs. The gate and the planner both use it."""

import math
from collections.abc import Iterator
from typing import Self

from gpt2run.engine.admission.costs import Costs, Work, work_of
from gpt2run.engine.prefix_cache import NoPrefixCache
from gpt2run.engine.residency import Residency
from gpt2run.engine.scheduler import Scheduler, Step
from gpt2run.engine.sequence import Sequence, SequenceGroup
from gpt2run.engine.types import ModelCard


class Simulator:
    """Every sequence is taken to run to its full length. It uses up the scheduler it is given."""

    def __init__(self, scheduler: Scheduler, costs: Costs) -> None:
        self.scheduler, self.now = scheduler, 0.0
        self._costs = costs
        loading = scheduler.residency.loading
        self._loaded_at = costs.load_s(loading) if loading else math.inf

    @classmethod
    def idle(
        cls, model: ModelCard, max_batch: int, costs: Costs, kv_bytes: float = math.inf
    ) -> Self:
        """Of a server that has loaded this model, and has no work yet."""
        scheduler = Scheduler(max_batch, Residency(), costs, kv_bytes, NoPrefixCache)
        scheduler.residency.loaded(model)
        return cls(scheduler, costs)

    def ends(self) -> Iterator[tuple[float, SequenceGroup]]:
        """The time and the group of each sequence's end, in order, if nothing else arrives."""
        while self.scheduler.has_work:
            for sequence in self.stride():
                if sequence.spent:
                    yield self.now, sequence.group

    def stride(self, until: float = math.inf) -> list[Sequence]:
        """Takes at once all the rounds that repeat, up to the one that reaches `until`.

        It returns the sequences that were fed. Those that are spent have left the scheduler.
        """
        scheduler, residency = self.scheduler, self.scheduler.residency
        steps, load = scheduler.plan()
        if load:
            self._loaded_at = self.now + self._costs.load_s(load.model)
        fed = [pair for step in steps.values() for pair in step]
        assert fed or residency.loading, "jobs wait, and nothing runs or loads"

        def round_s(middle: float) -> float:
            return sum(
                self._costs.step(step[0][0].group.model).predict(_work(step, middle))
                for step in steps.values()
            )

        if fed:
            rounds = min([_repeats(sequence, count) for sequence, count in fed])
            if rounds > 1 and (until := min(until, self._loaded_at)) < math.inf:
                rounds = max(1, min(rounds, math.ceil((until - self.now) / round_s(0))))
            self.now += rounds * round_s((rounds - 1) / 2)
            for sequence, count in fed:
                sequence.cached += rounds * count
                drawn = min(sequence.cached + 1, sequence.max_length) - len(sequence.token_ids)
                sequence.token_ids += [0] * drawn
                if sequence.spent:
                    scheduler.remove(sequence)
                sequence.shift_if_full()
        if residency.loading and (not fed or self.now >= self._loaded_at):
            residency.loaded(residency.loading)
            self.now, self._loaded_at = max(self.now, self._loaded_at), math.inf
        return [sequence for sequence, _ in fed]


def _work(step: Step, rounds_later: float) -> Work:
    logit_rows = scored_rows = 0
    for each, count in step:
        if each.job.top_logprobs is not None:
            logit_rows += (count - 1) * each.scores_prompt
            scored_rows += count if each.scores_prompt else 1
    spans = [(each.cached + rounds_later * count, count) for each, count in step]
    return work_of(spans, logit_rows, scored_rows)


def _repeats(sequence: Sequence, count: int) -> int:
    """The rounds for which it can go on being fed `count` tokens in just this way."""
    if (uncached := sequence.uncached) > 1:
        return max(1, uncached // count if count > 1 else uncached - 1)
    end = min(sequence.max_length, sequence.kv_tokens + 1)
    return end - len(sequence.token_ids) if sequence.generated else 1
