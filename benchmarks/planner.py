"""Calibrates the planner on a real server, and holds it to three other loads on the same one.

python -m benchmarks.planner [--rounds 5] [--seconds 2] [--model SOURCE]
"""

import sys
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.harness import Spread, markdown_table, ratio
from benchmarks.launcher import BUILD, Server
from benchmarks.models import stock_model
from gpt2run.cloud.market.market import load_market
from gpt2run.cloud.plan.calibrate import Calibration, read_calibrations
from gpt2run.cloud.plan.latency import (
    Container,
    Lengths,
    bench_arrivals,
    closed_loop,
    full_rate,
    jittered_p95_s,
)
from gpt2run.cloud.plan.sizes import find_model
from gpt2run.loadtest.results import Result, Workload, write_result
from gpt2run.loadtest.sweep import Sweep, run_sweep
from gpt2run.loadtest.traffic import Target

WITHIN = 0.15
MOST_REQUESTS = 2000
LEVELS = (1, 2, 4, 8, 16)  # clients
USUAL = Workload(prompt_tokens=6, new_tokens=64)
OPEN_SHARE = 0.4  # of the predicted full rate
# Each has lengths, and clients or a rate, that the calibration did not. None is an open loop.
LOADS = ((Lengths(24, 160), 12), (Lengths(128, 32), 3), (Lengths(16, 100), None))
FOLDER = BUILD / "planner"


class Figures(NamedTuple):
    tokens_per_s: float
    p95_s: float


def measured(result: Result) -> Figures:
    [point] = result.points
    if point.good != point.sent or not point.latency_s:
        raise click.ClickException(f"only {point.good} of {point.sent} requests were answered")
    return Figures(point.tokens_per_s, point.latency_s.p95)


def predicted(fit: Calibration, result: Result) -> Figures:
    """The simulation is told the requests' arrivals, and nothing else."""
    [point], workload = result.points, result.workload
    lengths = Lengths(workload.prompt_tokens, workload.new_tokens)
    container = Container(fit.speed, fit.server.max_batch, lengths)
    if point.rate:
        run = bench_arrivals(container, point.rate, point.sent)
        seconds = max(run.seconds, point.sent / point.rate)
    else:
        run = closed_loop(container, point.concurrency or 1, point.sent)
        seconds = run.seconds
    p95_s = jittered_p95_s(run.latencies_s, fit.speed.jitter)
    return Figures(point.sent * workload.new_tokens / seconds, p95_s)


def compare(fit: Calibration, rounds: list[Result]) -> tuple[list[str], bool]:
    [point], workload = rounds[0].points, rounds[0].workload
    load = f"{point.rate:g} a second" if point.rate else f"{point.concurrency} clients"
    row, met = [f"{load}, {workload.prompt_tokens} + {workload.new_tokens} tokens"], True
    ours = zip(*(predicted(fit, each) for each in rounds), strict=True)
    real = zip(*map(measured, rounds), strict=True)
    for predictions, measurements in zip(ours, real, strict=True):
        error = ratio(predictions, measurements)
        close = abs(error.median - 1) <= WITHIN
        row += [f"{Spread.of(measurements):.3g}", f"{error:.2f}{'' if close else ' (missed)'}"]
        met &= close
    return row, met


def calibrate(files: list[Path], model: Path) -> Calibration:
    [fit] = read_calibrations(files, load_market(), find_model(str(model)).shape)
    return fit


@click.command()
@click.option("--rounds", default=5, type=click.IntRange(1, 20))
@click.option("--seconds", default=2.0, type=click.FloatRange(0.5, 60), help="At each bench level.")
@click.option("--model", type=Path, help="A local checkpoint; by default the stock 124M.")
def main(rounds: int, seconds: float, model: Path | None) -> None:
    """The calibration and the loads take turns, so that the machine's drift meets them alike.

    A round sends for 20 times --seconds. The exit status is 1 if a median misses its target.
    """
    model = model or stock_model()
    FOLDER.mkdir(parents=True, exist_ok=True)
    files = [FOLDER / f"levels-{number}.json" for number in range(rounds)]
    levels: list[Result] = []
    loads: list[list[Result]] = [[] for _ in LOADS]
    with Server(model=model) as server:
        target = Target(server.url)
        run_sweep(target, USUAL, Sweep([16], [], 1, MOST_REQUESTS))  # touches the caches' pages
        for number, file in enumerate(files):
            levels.append(run_sweep(target, USUAL, Sweep(LEVELS, [], seconds, MOST_REQUESTS)))
            write_result(levels[-1], file)
            if not number:
                first = calibrate([file], model)
            for results, (lengths, clients) in zip(loads, LOADS, strict=True):
                full = full_rate(Container(first.speed, first.server.max_batch, lengths))
                loop = ([clients], []) if clients else ([], [round(OPEN_SHARE * full, 2)])
                sweep = Sweep(*loop, len(LEVELS) * seconds, MOST_REQUESTS)
                results.append(run_sweep(target, Workload(**lengths._asdict()), sweep))
                write_result(results[-1], FOLDER / f"load-{lengths.prompt_tokens}-{number}.json")

    fit = calibrate(files, model)
    facts = fit.server
    print(f"{facts.hardware}, {facts.threads} threads, {facts.precision} ({facts.kernels})")
    for at, clients in enumerate(LEVELS):
        speeds = Spread.of(each.points[at].tokens_per_s for each in levels)
        print(f"The calibration's level of {clients}: {speeds:.0f} tokens/s")
    print(f"The fit's worst miss is {fit.misfit:.0%}, and its jitter {fit.speed.jitter:.0%}.\n")
    compared = [compare(fit, results) for results in loads]
    error = f"Predicted over measured, within {WITHIN:.0%}"
    print(markdown_table(("Load", "Tokens/s", error, "p95, s", error), [r for r, _ in compared]))
    sys.exit(not all(met for _, met in compared))


if __name__ == "__main__":
    main()
