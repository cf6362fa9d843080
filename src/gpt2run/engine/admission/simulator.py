"""Runs a copy of the scheduler forward on predicted costs, to see when each sequence will end."""

import math
from collections.abc import Iterator

from gpt2run.engine.admission.costs import Costs, work_of
from gpt2run.engine.scheduler import Scheduler
from gpt2run.engine.sequence import SequenceGroup


def forecast(scheduler: Scheduler, costs: Costs) -> Iterator[tuple[float, SequenceGroup]]:
    """Seconds from now, and the job, for each sequence's end in order. It uses up `scheduler`.

    Every sequence is taken to run to its full length. Rounds that repeat are taken at one stride.
    """
    residency, now = scheduler.residency, 0.0
    loaded_at = costs.load_s(residency.loading) if residency.loading else math.inf
    while scheduler.has_work:
        steps, load = scheduler.plan()
        if load:
            loaded_at = now + costs.load_s(load.model)
        fed = [pair for step in steps.values() for pair in step]
        assert fed or residency.loading, "jobs wait, and nothing runs or loads"
        if fed:
            rounds = min(each.prompt_left // count or each.tokens_left for each, count in fed)
            middle, round_s = (rounds - 1) / 2, 0.0
            for step in steps.values():
                work = work_of((each.fed + middle * count, count) for each, count in step)
                round_s += costs.step(step[0][0].group.model).predict(work)
            if now + rounds * round_s > loaded_at:
                rounds = max(1, math.ceil((loaded_at - now) / round_s))
            now += rounds * round_s
            for sequence, count in fed:
                sequence.advance(rounds * count)
                if sequence.spent:
                    scheduler.remove(sequence)
                    yield now, sequence.group
        if residency.loading and (not fed or now >= loaded_at):
            residency.loaded(residency.loading)
            now, loaded_at = max(now, loaded_at), math.inf
