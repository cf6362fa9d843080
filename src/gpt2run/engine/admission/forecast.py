"""When each request will end, from the tokens ahead of it and the learnt cost of a step.

The sequences are lined up in the scheduler's fair order. Each starts at the step at which a slot
comes free, and ends its prompt and its new tokens later. The seconds up to any step are then a sum
of straight lines. The work depends on the number of sequences, and not on their lengths.
"""

import functools
import heapq
import itertools
import math
from collections import Counter
from typing import NamedTuple

from gpt2run.engine.admission.costs import MOST_REDRAWS, Costs
from gpt2run.engine.scheduler import Scheduler
from gpt2run.engine.sequence import Sequence, SequenceGroup
from gpt2run.engine.types import kv_blocks, shift_size


class _Demand(NamedTuple):
    """What a sequence still needs if it runs to its planned length."""

    unread: int  # Prefill feeds this many tokens before its next draw.
    prefill_s: float
    steps: float  # It then takes this many steps,
    step_s: float  # and adds this to each.


class Forecast(NamedTuple):
    ends_s: dict[SequenceGroup, float]
    queue_s: float  # The last sequence that waits will start this soon.


def _demand(sequence: Sequence, costs: Costs, chunk: int) -> _Demand:
    job, model = sequence.job, sequence.group.model
    _, row_s, token_s, context_s, prompt_s, logits_s, score_s, _ = costs.step(model).seconds_each
    start, length, new = sequence.cached, sequence.length, max(1, sequence.planned_remaining)
    if sequence.shares_prompt and sequence.index % job.samples and not sequence.generated:
        start = length - 1  # It copies its prompt, which is the only cache hit that is counted on.
    so_far = sequence.output.discarded / (sequence.generated + 16)
    redraws = max(costs.redraws(model), min(so_far, MOST_REDRAWS))
    unread, steps = max(0, length - start - 1), new * (1 + redraws)
    if job.top_logprobs is not None:
        row_s += score_s
    if job.score_prompt:
        token_s += logits_s + score_s
    row_s += context_s * min(length + new / 2, 0.75 * model.n_ctx + length / 4)
    if job.context_shift and (excess := length + new - 1 - model.n_ctx) > 0:
        shifts = math.ceil(excess / shift_size(model.n_ctx, job.keep_tokens))
        again = (model.n_ctx - job.keep_tokens) // 2 - 1
        steps += shifts * (again // chunk)
        row_s += shifts * again * (token_s + prompt_s * (job.keep_tokens + again / 2)) / steps
    return _Demand(unread, unread * (token_s + prompt_s * (start + unread / 2)), steps, row_s)


def forecast(
    groups: list[SequenceGroup], scheduler: Scheduler, costs: Costs, stays_full: bool = False
) -> Forecast:
    """Holds if nothing else arrives, and if the groups' models are loaded.

    With `stays_full`, later arrivals are taken to fill each slot that the queue leaves free.
    """
    sequences = _in_fair_order(groups)
    slots = _slots(sequences, scheduler)
    free_at, start = [0.0] * slots, 0.0
    slopes: list[tuple[float, float]] = []  # From that step on, each takes that much longer.
    ends: dict[SequenceGroup, float] = {}
    last_steps: dict[str, float] = {}  # by model
    prompts = Counter(each.group.model.name for each in sequences if each.uncached > 1)
    chunk_of = functools.cache(costs.prefill_chunk)
    unread, readers, rows_s = 0, 0, []
    for sequence in sequences:
        group, name, start = sequence.group, sequence.group.model.name, free_at[0]
        chunk = chunk_of(group.model, slots - 1, prompts[name], sequence.scores_prompt)
        last = last_steps.get(name, start)
        needs, draws_from = _demand(sequence, costs, chunk), start
        if needs.unread:
            unread, readers = unread + needs.unread, readers + 1
            # Prompts are read in order, but half of each chunk goes to the shortest.
            ahead = min(unread, 2 * readers * needs.unread)
            draws_from = max(start + needs.unread // chunk, ahead // chunk)
            each_s = needs.prefill_s / (draws_from + 1 - start)
            slopes += (start, each_s), (draws_from + 1, -each_s)
        end = draws_from + needs.steps
        slopes += (start, needs.step_s), (end, -needs.step_s)
        if end > last:  # A model's step reads its weights once, for however many sequences.
            weights_s = costs.step(group.model).seconds_each[0]
            slopes += (last, weights_s), (end, -weights_s)
        last_steps[name] = max(last, end)
        ends[group] = max(ends.get(group, 0), end)
        heapq.heapreplace(free_at, end)
        rows_s.append(needs.step_s)
    if stays_full and start:
        slopes += zip(free_at, itertools.repeat(sorted(rows_s)[len(rows_s) // 2]))
    seconds, step, total_s, slope = {0.0: 0.0}, 0.0, 0.0, 0.0
    for at, change in sorted(slopes):
        seconds[at] = total_s = total_s + slope * (at - step)
        step, slope = at, slope + change
    return Forecast({group: seconds[end] for group, end in ends.items()}, seconds[start])


def _in_fair_order(groups: list[SequenceGroup]) -> list[Sequence]:
    """Each client's first sequence comes before any client's second, and so for its requests."""
    by_request = [
        (number, sequence.slot is None, group.arrived_at, at, sequence)
        for at, group in enumerate(groups)
        for number, sequence in enumerate(group.unfinished)
    ]
    seen: Counter[str] = Counter()
    by_client = []
    for _, waits, arrived_at, at, sequence in sorted(by_request):
        seen[sequence.job.client] += 1
        by_client.append((seen[sequence.job.client], waits, arrived_at, at, sequence))
    return [entry[-1] for entry in sorted(by_client)]


def _slots(sequences: list[Sequence], scheduler: Scheduler) -> int:
    """The sequences that run at once, which the KV cache may limit before the batch does."""
    free_bytes = scheduler.kv.budget_bytes
    for count, each in enumerate(sequences[: scheduler.max_batch]):
        free_bytes -= kv_blocks(each.kv_tokens) * each.group.model.kv_block_bytes
        if free_bytes < 0:
            return max(1, count)
    return min(len(sequences), scheduler.max_batch)
