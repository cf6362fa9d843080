"""Calibrates the planner by one bench run, then holds it to three other loads on the same server.

python -m benchmarks.planner [--seconds 5] [--model SOURCE]
"""

import statistics
import sys
from pathlib import Path

import click
from msgspec import structs

from benchmarks.harness import markdown_table, stock_model
from benchmarks.launcher import BUILD, Server
from gpt2run.cloud.market.market import load_market
from gpt2run.cloud.plan.calibrate import Calibration, read_calibrations
from gpt2run.cloud.plan.latency import (
    Container,
    Lengths,
    bench_arrivals,
    closed_loop,
    full_rate,
    percentiles,
)
from gpt2run.cloud.plan.sizes import find_model
from gpt2run.cloud.plan.speed import Speed
from gpt2run.loadtest.results import Result, Workload, write_result
from gpt2run.loadtest.sweep import Sweep, run_sweep
from gpt2run.loadtest.traffic import Target

THROUGHPUT_WITHIN, P95_WITHIN = 0.15, 0.15
MOST_REQUESTS = 2000
LEVELS, REPEATED = (1, 2, 4, 8, 16), 8  # clients
LOAD_LEVELS = 5  # each other load runs as long as this many levels
USUAL = Workload(prompt_tokens=6, new_tokens=64)
OPEN_SHARE = 0.4  # of the predicted full rate
# Each has lengths, and clients or a rate, that the calibration did not. None is an open loop.
LOADS = ((Lengths(24, 160), 12), (Lengths(128, 32), 3), (Lengths(16, 100), None))


def predict(speed: Speed, max_batch: int, result: Result) -> tuple[float, float]:
    """Tokens a second and p95. The simulation is told the requests' arrivals, and nothing else."""
    [point], workload = result.points, result.workload
    container = Container(speed, max_batch, Lengths(workload.prompt_tokens, workload.new_tokens))
    if point.rate:
        run = bench_arrivals(container, point.rate, point.sent)
        seconds = max(run.seconds, point.sent / point.rate)
    else:
        run = closed_loop(container, point.concurrency or 1, point.sent)
        seconds = run.seconds
    return point.sent * workload.new_tokens / seconds, percentiles(run.latencies_s).p95


def compare(
    calibration: Calibration, result: Result, slowdowns: list[float]
) -> tuple[list[str], bool]:
    """`slowdowns` are the machine's, against the calibration, just before and after this load."""
    [point], workload = result.points, result.workload
    if point.good != point.sent or not point.latency_s:
        raise click.ClickException(f"only {point.good} of {point.sent} requests were answered")
    speed, batch = calibration.speed, calibration.server.max_batch
    load = f"{point.rate:g} a second" if point.rate else f"{point.concurrency} clients"
    row, met = [f"{load}, {workload.prompt_tokens} + {workload.new_tokens} tokens"], True
    drifted = [predict(speed.slowed(each), batch, result) for each in slowdowns]
    for predicted, measured, within, others, digits in zip(
        predict(speed, batch, result),
        (point.tokens_per_s, point.latency_s.p95),
        (THROUGHPUT_WITHIN, P95_WITHIN),
        zip(*drifted, strict=True),
        (0, 2),
        strict=True,
    ):
        close = abs(predicted / measured - 1) <= within
        ratio = f"{predicted / measured:.2f}{'' if close else ' (missed)'}"
        row.append(f"{predicted:.{digits}f} / {measured:.{digits}f} = {ratio}")
        row.append(f"{min(others) / measured:.2f} to {max(others) / measured:.2f}")
        met &= close
    return row, met


@click.command()
@click.option("--seconds", default=5.0, type=click.FloatRange(0.5, 60), help="At each bench level.")
@click.option("--model", type=Path, help="A local checkpoint; by default the stock 124M.")
def main(seconds: float, model: Path | None) -> None:
    """It sends for 25 times --seconds in all, and exits with 1 if a target is missed."""
    model = model or stock_model()
    BUILD.mkdir(parents=True, exist_ok=True)
    saved = BUILD / "planner-calibration.json"
    with Server(model=model) as server:
        target = Target(f"http://127.0.0.1:{server.port}")

        def repeat() -> float:
            sweep = Sweep([REPEATED], [], seconds, MOST_REQUESTS)
            return run_sweep(target, USUAL, sweep).points[0].tokens_per_s

        run_sweep(target, USUAL, Sweep([16], [], 1, MOST_REQUESTS))  # touches the caches' pages
        repeats = [repeat()]
        levels = run_sweep(target, USUAL, Sweep(LEVELS, [], seconds, MOST_REQUESTS))
        write_result(levels, saved)
        [calibration] = read_calibrations([saved], load_market(), find_model(str(model)).shape)
        speed, facts = calibration.speed, calibration.server
        calibrated = levels.points[LEVELS.index(REPEATED)].tokens_per_s
        repeats.append(repeat())
        compared = []
        for number, (lengths, clients) in enumerate(LOADS, 1):
            rate = round(OPEN_SHARE * full_rate(Container(speed, facts.max_batch, lengths)), 2)
            loop = ([clients], []) if clients else ([], [rate])
            sweep = Sweep(*loop, LOAD_LEVELS * seconds, MOST_REQUESTS)
            result = run_sweep(target, Workload(**lengths._asdict()), sweep)
            write_result(result, BUILD / f"planner-load-{number}.json")
            repeats.append(repeat())
            slowdowns = [calibrated / each for each in repeats[-2:]]
            compared.append(compare(calibration, result, slowdowns))
    print(f"{facts.hardware}, {facts.threads} threads, {facts.precision} ({facts.kernels})")
    errors = []
    for point in levels.points:
        fitted, _ = predict(speed, facts.max_batch, structs.replace(levels, points=[point]))
        errors.append(f"{fitted / point.tokens_per_s - 1:+.0%} at {point.concurrency}")
    print(f"The fit is within {calibration.misfit:.0%} of its levels: {', '.join(errors)} clients.")
    noise = (max(repeats) - min(repeats)) / statistics.median(repeats)
    print(
        f"The machine's noise is {noise:.0%}: before and after each part, {REPEATED} clients got "
        f"{', '.join(f'{each:.0f}' for each in repeats)} tokens/s ({calibrated:.0f} in the fit).\n"
        "Predicted / measured. 'Drifted' is that ratio at the machine's speed just before and "
        "after the load.\nA miss that stays there is the model's.\n"
    )
    header = (
        *("Load", f"Tokens/s, within {THROUGHPUT_WITHIN:.0%}", "Drifted"),
        *(f"p95 s, within {P95_WITHIN:.0%}", "Drifted"),
    )
    print(markdown_table(header, [row for row, _ in compared]))
    sys.exit(not all(met for _, met in compared))


if __name__ == "__main__":
    main()
