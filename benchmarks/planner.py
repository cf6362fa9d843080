"""Calibrates the planner by one bench run, then holds it to three other loads on the same server.

python -m benchmarks.planner [--seconds 6] [--model SOURCE]
"""

import math
import sys
from pathlib import Path

import click

from benchmarks.harness import markdown_table, stock_model
from benchmarks.launcher import BUILD, Server
from gpt2run.cloud.market.market import load_market
from gpt2run.cloud.plan.calibrate import Calibration, read_calibrations
from gpt2run.cloud.plan.latency import (
    Container,
    Lengths,
    closed_loop,
    full_rate,
    open_loop,
    percentiles,
)
from gpt2run.cloud.plan.sizes import find_model
from gpt2run.loadtest.results import Result, Workload, write_result
from gpt2run.loadtest.sweep import Sweep, run_sweep
from gpt2run.loadtest.traffic import Target

THROUGHPUT_WITHIN, P95_WITHIN = 0.15, 0.25
MOST_REQUESTS = 2000
OPEN_SHARE = 0.4  # of the predicted full rate
# Each has lengths, and clients or a rate, that the calibration did not. None is an open loop.
LOADS = ((Lengths(24, 160), 12), (Lengths(128, 32), 3), (Lengths(16, 100), None))


def compare(calibration: Calibration, result: Result) -> tuple[list[str], bool]:
    """The simulation is told the number of requests and their arrivals, and nothing else."""
    [point], workload = result.points, result.workload
    if point.good != point.sent or not point.latency_s:
        raise click.ClickException(f"only {point.good} of {point.sent} requests were answered")
    lengths = Lengths(workload.prompt_tokens, workload.new_tokens)
    container = Container(calibration.speed, calibration.server.max_batch, lengths)
    if point.rate:
        load, run = f"{point.rate:g} a second", open_loop(container, point.rate, point.sent, seed=0)
    else:
        clients = point.concurrency or 1
        load, run = f"{clients} clients", closed_loop(container, clients, point.sent)
    row, met = [f"{load}, {lengths.prompt_tokens} + {lengths.new_tokens} tokens"], True
    for predicted, measured, within in (
        (point.sent * lengths.new_tokens / run.seconds, point.tokens_per_s, THROUGHPUT_WITHIN),
        (percentiles(run.latencies_s).p95, point.latency_s.p95, P95_WITHIN),
    ):
        close = abs(predicted / measured - 1) <= within
        digits = max(0, 2 - math.floor(math.log10(measured)))
        ratio = f"{predicted / measured:.2f}{'' if close else ' (missed)'}"
        row.append(f"{predicted:.{digits}f} / {measured:.{digits}f} = {ratio}")
        met &= close
    return row, met


@click.command()
@click.option("--seconds", default=6.0, type=click.FloatRange(0.5, 60), help="At each bench level.")
@click.option("--model", type=Path, help="A local checkpoint; by default the stock 124M.")
def main(seconds: float, model: Path | None) -> None:
    """Each other load runs four times as long as a level. It exits with 1 if a target is missed."""
    model = model or stock_model()
    BUILD.mkdir(parents=True, exist_ok=True)
    saved = BUILD / "planner-calibration.json"
    with Server(model=model) as server:
        target = Target(f"http://127.0.0.1:{server.port}")
        usual = Workload(prompt_tokens=6, new_tokens=64)
        run_sweep(target, usual, Sweep([16], [], 1, MOST_REQUESTS))  # touches the caches' pages
        write_result(
            run_sweep(target, usual, Sweep([1, 2, 4, 8, 16], [], seconds, MOST_REQUESTS)), saved
        )
        [calibration] = read_calibrations([saved], load_market(), find_model(str(model)).shape)
        compared = []
        for number, (lengths, clients) in enumerate(LOADS, 1):
            capacity = full_rate(
                Container(calibration.speed, calibration.server.max_batch, lengths)
            )
            levels = ([clients], []) if clients else ([], [round(OPEN_SHARE * capacity, 2)])
            sweep = Sweep(*levels, 4 * seconds, MOST_REQUESTS)
            result = run_sweep(target, Workload(**lengths._asdict()), sweep)
            write_result(result, BUILD / f"planner-load-{number}.json")
            compared.append(compare(calibration, result))
    facts = calibration.server
    print(f"{facts.hardware}, {facts.threads} threads, {facts.precision} ({facts.kernels})")
    print(f"The fit is within {calibration.misfit:.0%} of its own levels. Predicted / measured:\n")
    header = (
        "Load",
        f"Tokens/s, within {THROUGHPUT_WITHIN:.0%}",
        f"p95 s, within {P95_WITHIN:.0%}",
    )
    print(markdown_table(header, [row for row, _ in compared]))
    sys.exit(not all(met for _, met in compared))


if __name__ == "__main__":
    main()
