"""Runs the server's own scheduler over made-up arrivals, with predicted times for its steps."""

import functools
import itertools
import math
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from gpt2run.cloud.plan.speed import Speed
from gpt2run.engine.admission.costs import Costs, StepCost
from gpt2run.engine.admission.simulator import Simulator
from gpt2run.engine.residency import Residency
from gpt2run.engine.scheduler import Scheduler
from gpt2run.engine.sequence import Sequence, SequenceGroup
from gpt2run.engine.types import Job, ModelCard
from gpt2run.loadtest.results import Percentiles
from gpt2run.loadtest.traffic import poisson

REQUESTS = 500
SEED = 1


class Lengths(NamedTuple):
    prompt_tokens: int
    new_tokens: int


class Container(NamedTuple):
    speed: Speed
    max_batch: int
    lengths: Lengths


class Run(NamedTuple):
    seconds: float
    latencies_s: list[float]  # in order of finishing
    first_tokens_s: list[float]


def simulate(container: Container, arrivals: Iterable[float], follow_ups: int = 0) -> Run:
    """Each of the first `follow_ups` answers brings a new request at once, as in a closed loop."""
    speed, max_batch, lengths = container
    model = ModelCard("", 1, sum(lengths), 0, speed.prefill_chunk)
    job = Job([[0] * lengths.prompt_tokens], lengths.new_tokens)
    costs = Costs(model, StepCost(speed.each_s))
    scheduler = Scheduler(max_batch, Residency(), costs)
    scheduler.residency.loaded(model)
    server, due = Simulator(scheduler, costs), deque(arrivals)
    latencies: list[float] = []
    first_tokens: dict[Sequence, float] = {}
    while due or scheduler.has_work:
        if not scheduler.has_work:
            server.now = max(server.now, due[0])
        # The scheduler looks at all that wait in every round, so only a batch of them is shown it.
        while due and due[0] <= server.now and len(scheduler.waiting) < max_batch:
            scheduler.add(SequenceGroup(job, model, due.popleft()))
            server.now += speed.request_s
        has_room = len(scheduler.running) + len(scheduler.waiting) < max_batch
        for sequence in server.stride(due[0] if due and has_room else math.inf):
            if sequence.generated and sequence not in first_tokens:
                first_tokens[sequence] = server.now - sequence.group.arrived_at
            if sequence.spent:
                latencies.append(server.now - sequence.group.arrived_at)
                if len(latencies) <= follow_ups:
                    due.append(server.now)
    return Run(server.now, latencies, list(first_tokens.values()))


def closed_loop(container: Container, clients: int, requests: int) -> Run:
    return simulate(container, [0.0] * min(clients, requests), requests - clients)


def open_loop(container: Container, rate: float, requests: int, seed: int = SEED) -> Run:
    return simulate(container, itertools.islice(poisson(rate, math.inf, seed), requests))


def percentiles(values: list[float]) -> Percentiles:
    found = Percentiles.of(values)
    assert found is not None
    return found


@functools.lru_cache(4096)
def p95_s(container: Container, rate: float) -> float:
    """Under Poisson arrivals. The first answers are left out, since they met an empty server."""
    latencies = open_loop(container, rate, max(REQUESTS, 12 * container.max_batch)).latencies_s
    return percentiles(latencies[len(latencies) // 10 :]).p95


@functools.lru_cache(4096)
def alone_s(speed: Speed, lengths: Lengths) -> float:
    return simulate(Container(speed, 1, lengths), [0.0]).seconds


@functools.lru_cache(4096)
def full_rate(container: Container) -> float:
    """Requests a second with every slot taken: each pays for its own work and a share of steps."""
    speed, max_batch, lengths = container
    chunks = math.ceil(lengths.prompt_tokens / speed.prefill_chunk)
    steps = chunks + lengths.new_tokens - 1
    own_steps = max(steps / max_batch, lengths.prompt_tokens / speed.prefill_chunk)
    return 1 / (alone_s(speed, lengths) - (steps - own_steps) * speed.each_s[0])
