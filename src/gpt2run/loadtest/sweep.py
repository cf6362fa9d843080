"""Measures one level of load after another."""

import datetime
import itertools
import logging
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import structs

from gpt2run.console.progress import progress
from gpt2run.console.wording import counted
from gpt2run.loadtest.results import Point, Result, Sample, Workload, summarise
from gpt2run.loadtest.traffic import Target, closed_loop, open_loop, poisson, request_fields

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sweep:
    concurrencies: Sequence[int]
    rates: Sequence[float]
    seconds: float  # of sending, at each level
    most_requests: int  # at each level


def run_sweep(target: Target, workload: Workload, sweep: Sweep) -> Result:
    """Ctrl-C keeps the levels that were finished."""
    server = target.ask("/ready")  # also waits out a cold start
    fields = request_fields(target, workload)
    usage = target.ask("/generate", fields | {"stream": False})["usage"]
    workload = structs.replace(workload, prompt_tokens=usage["prompt_tokens"])
    if 0 < usage["completion_tokens"] < workload.new_tokens:
        log.warning("the server writes %d tokens for this request", usage["completion_tokens"])
        workload = structs.replace(workload, new_tokens=usage["completion_tokens"])
    levels = [(n, None) for n in sweep.concurrencies] + [(None, rate) for rate in sweep.rates]
    points: list[Point] = []
    try:
        for concurrency, rate in levels:
            points.append(_measure(target, fields, sweep, concurrency, rate))
    except KeyboardInterrupt:
        if not points:
            raise
    facts = {k: v for k, v in server.items() if k not in ("status", "running", "waiting")}
    date = datetime.date.today().isoformat()
    return Result(date=date, server=facts, workload=workload, points=points)


def _measure(
    target: Target,
    fields: dict[str, Any],
    sweep: Sweep,
    concurrency: int | None,
    rate: float | None,
) -> Point:
    label = f"{rate:g} a second" if rate else counted(concurrency or 1, "client")
    with progress(label, sweep.seconds) as advance:
        started_at = shown_at = time.monotonic()

        def request(due_at: float) -> Sample:
            nonlocal shown_at
            sample = target.generate(fields, due_at)
            before, shown_at = shown_at, time.monotonic()
            advance(shown_at - before)
            return sample

        sending_s = 0.0
        if rate:
            offsets = list(itertools.islice(poisson(rate, sweep.seconds), sweep.most_requests))
            samples = open_loop((offset, request) for offset in offsets)
            sending_s = sweep.seconds if len(offsets) < sweep.most_requests else 0
        else:
            samples = closed_loop(request, concurrency or 1, sweep.seconds, sweep.most_requests)
        seconds = max(time.monotonic() - started_at, sending_s)
    for problem, count in Counter(s.problem for s in samples if s.problem).most_common(3):
        log.warning("%s failed: %s", counted(count, "request"), problem)
    point = summarise(samples, seconds, fields["deadline_ms"] and fields["deadline_ms"] / 1000)
    return structs.replace(point, concurrency=concurrency, rate=rate)
