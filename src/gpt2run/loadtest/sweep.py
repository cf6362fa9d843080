"""Measures one level of load after another."""

import datetime
import logging
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec import structs

from gpt2run.console.progress import progress
from gpt2run.console.wording import counted
from gpt2run.errors import UserError
from gpt2run.loadtest.results import Point, Result, Sample, Workload, summarise
from gpt2run.loadtest.traffic import Json, Target, closed_loop, open_loop, request_fields, scattered

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sweep:
    concurrencies: Sequence[int]
    rates: Sequence[float]
    seconds: float  # of sending, at each level
    most_requests: int  # at each level

    def __post_init__(self) -> None:
        for rate in self.rates:
            if round(rate * self.seconds) < 1:
                raise UserError(
                    f"--rate {rate:g} sends no request in {self.seconds:g} s; raise --seconds to "
                    f"{1 / rate:g} or more"
                )


def run_sweep(target: Target, workload: Workload, sweep: Sweep) -> Result:
    """Ctrl-C keeps the levels that were finished, and so does a server that stops answering."""
    server = target.ask("/ready")  # also waits out a cold start
    fields = request_fields(target, workload)
    usage = target.ask("/generate", fields() | {"stream": False})["usage"]
    levels = [(n, None) for n in sweep.concurrencies] + [(None, rate) for rate in sweep.rates]
    deadline_s = workload.deadline_ms and workload.deadline_ms / 1000
    points: list[Point] = []
    lengths: list[int] = []
    try:
        for concurrency, rate in levels:
            samples, seconds = _measure(target, fields, sweep, concurrency, rate)
            point = summarise(samples, seconds, deadline_s)
            sent_rate = rate and round(rate * sweep.seconds) / sweep.seconds
            points.append(structs.replace(point, concurrency=concurrency, rate=sent_rate))
            lengths += [sample.tokens for sample in samples if sample.outcome == "whole"]
            if point.failed == point.sent:
                break
    except KeyboardInterrupt:
        if not points:
            raise
    mean = max(1, round(statistics.fmean(lengths or [usage["completion_tokens"]])))
    if mean != workload.new_tokens:
        log.warning("the server wrote %s a request on average", counted(mean, "token"))
    workload = structs.replace(workload, prompt_tokens=usage["prompt_tokens"], new_tokens=mean)
    facts = {k: v for k, v in server.items() if k not in ("status", "running", "waiting")}
    date = datetime.date.today().isoformat()
    return Result(date=date, server=facts, workload=workload, points=points)


def require_success(result: Result) -> None:
    sent = counted(sum(point.sent for point in result.points), "request")
    if failed := sum(point.failed for point in result.points):
        raise UserError(f"{failed} of {sent} failed, so these figures are not the server's speed")
    if not any(point.good or point.late for point in result.points):
        raise UserError(f"the server answered none of {sent}, so nothing was measured")


def _measure(
    target: Target,
    fields: Callable[[], Json],
    sweep: Sweep,
    concurrency: int | None,
    rate: float | None,
) -> tuple[list[Sample], float]:
    """One level's requests, and the seconds that they took."""
    label = f"{rate:g} a second" if rate else counted(concurrency or 1, "client")
    with progress(label, sweep.seconds) as advance:
        started_at = shown_at = time.monotonic()

        def request(due_at: float) -> Sample:
            nonlocal shown_at
            sample = target.generate(fields(), due_at)
            before, shown_at = shown_at, time.monotonic()
            advance(shown_at - before)
            return sample

        sending_s = 0.0
        if rate:
            count = min(due := round(rate * sweep.seconds), sweep.most_requests)
            sending_s = sweep.seconds * count / due
            samples = open_loop((offset, request) for offset in scattered(count, sending_s))
        else:
            samples = closed_loop(request, concurrency or 1, sweep.seconds, sweep.most_requests)
        seconds = max(time.monotonic() - started_at, sending_s)
    for problem, count in Counter(s.problem for s in samples if s.problem).most_common(3):
        log.warning("%s failed: %s", counted(count, "request"), problem)
    return samples, seconds
