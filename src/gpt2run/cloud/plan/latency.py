"""Runs the server's own scheduler over made-up arrivals, with predicted times for its steps."""

import functools
import itertools
import math
from collections import deque
from collections.abc import Iterable
from statistics import NormalDist, fmean
from typing import NamedTuple

from gpt2run.cloud.plan.simulator import Simulator
from gpt2run.cloud.plan.speed import Speed
from gpt2run.engine.admission.costs import Costs, StepCost
from gpt2run.engine.sequence import Sequence, SequenceGroup
from gpt2run.engine.types import Job, ModelCard
from gpt2run.loadtest.results import Percentiles
from gpt2run.loadtest.traffic import poisson, scattered

REQUESTS = 500
SEED = 1
_NORMAL_SCORES = [NormalDist().inv_cdf((n + 0.5) / 50) for n in range(50)]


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


def _costs(container: Container) -> tuple[ModelCard, Costs]:
    """With no prefix cache and no speculation, since what they save depends on the texts."""
    model = ModelCard("", 1, sum(container.lengths), 0, container.speed.prefill_chunk)
    return model, Costs(model, StepCost(container.speed.each_s))


def simulate(container: Container, arrivals: Iterable[float], follow_ups: int = 0) -> Run:
    """Each of the first `follow_ups` answers brings a new request at once, as in a closed loop."""
    speed, max_batch, lengths = container
    model, costs = _costs(container)
    job = Job([[0] * lengths.prompt_tokens], lengths.new_tokens)
    server = Simulator(model, max_batch, costs)
    scheduler, due = server.scheduler, deque(arrivals)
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


def open_loop(container: Container, rate: float, requests: int) -> Run:
    return simulate(container, itertools.islice(poisson(rate, math.inf, SEED), requests))


def bench_arrivals(container: Container, rate: float, sent: int, first: int | None = None) -> Run:
    """The very arrivals that `bench --rate` sent, or the first of them."""
    return simulate(container, scattered(sent, sent / rate)[:first])


def percentiles(values: list[float]) -> Percentiles:
    found = Percentiles.of(values)
    assert found is not None
    return found


def jittered_p95_s(latencies_s: list[float], jitter: float) -> float:
    """Each simulated time stands for a log-normal spread of real ones."""
    factors = [math.exp(jitter * score) for score in _NORMAL_SCORES] if jitter else [1]
    return percentiles([each * factor for each in latencies_s for factor in factors]).p95


@functools.lru_cache(4096)
def p95_s(container: Container, rate: float) -> float:
    """Under Poisson arrivals. The first answers are left out, since they met an empty server."""
    latencies = open_loop(container, rate, max(REQUESTS, 12 * container.max_batch)).latencies_s
    return jittered_p95_s(latencies[len(latencies) // 10 :], container.speed.jitter)


def in_flight(container: Container, rate: float) -> float:
    """The mean number of requests inside, which is what an autoscaler goes by (Little's law)."""
    latencies = open_loop(container, rate, max(REQUESTS, 12 * container.max_batch)).latencies_s
    return rate * fmean(latencies[len(latencies) // 10 :])


@functools.lru_cache(4096)
def alone_s(speed: Speed, lengths: Lengths) -> float:
    return simulate(Container(speed, 1, lengths), [0.0]).seconds


@functools.lru_cache(4096)
def full_rate(container: Container) -> float:
    """Requests a second with every slot taken: each pays for its own work and a share of steps."""
    speed, max_batch, lengths = container
    decode_steps, prefill_steps = lengths.new_tokens - 1, _crowded_prefill_steps(container)
    steps_alone = math.ceil(lengths.prompt_tokens / speed.prefill_chunk) + decode_steps
    own_steps = max((math.ceil(prefill_steps) + decode_steps) / max_batch, prefill_steps)
    return 1 / (alone_s(speed, lengths) - (steps_alone - own_steps) * speed.each_s[0])


def _crowded_prefill_steps(container: Container) -> float:
    """A chunk shrinks beside streams, and the chunks in turn decide how many streams there are."""
    (model, costs), (prompt_tokens, new_tokens) = _costs(container), container.lengths
    beside_streams = 0  # of the prompt's tokens
    for streams in range(container.max_batch - 1, 0, -1):
        chunk = costs.prefill_chunk(model, streams, prompts=container.max_batch - streams)
        beside_streams = (new_tokens - 1) * chunk
        if beside_streams >= streams * prompt_tokens:
            return prompt_tokens / chunk
    shared_steps = new_tokens - 1 if beside_streams else 0
    chunk = costs.prefill_chunk(model, 0, prompts=container.max_batch)
    return shared_steps + (prompt_tokens - beside_streams) / chunk
