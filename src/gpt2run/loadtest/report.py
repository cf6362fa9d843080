"""A bench result as a table and as a plot."""

from pathlib import Path

from rich import box
from rich.table import Table

from gpt2run.console.plots import figure
from gpt2run.loadtest.results import Percentiles, Point, Result


def table(result: Result) -> Table:
    work = result.workload
    title = f"{work.prompt_tokens} prompt tokens and {work.new_tokens} new; times in ms"
    rows = Table(title=title, box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1))
    first = ["First"] if work.stream else []
    for heading in ("Load", "Tokens/s", "Goodput", *first, "p50", "p95", "p99"):
        rows.add_column(heading, justify="right", no_wrap=True)
    for heading in ("Good", "Late", "429", "Failed"):
        rows.add_column(heading, justify="right", no_wrap=True)
    for point in result.points:
        rows.add_row(
            f"{point.rate:g}/s" if point.rate else f"{point.concurrency}",
            f"{point.tokens_per_s:.0f}",
            f"{point.goodput_per_s:.0f}",
            *_milliseconds(point.first_token_s)[: len(first)],
            *_milliseconds(point.latency_s),
            *map(str, (point.good, point.late, point.refused, point.failed)),
        )
    return rows


def plot(result: Result, path: Path) -> None:
    kinds: dict[str, list[tuple[float, Point]]] = {
        "Clients": [(p.concurrency, p) for p in result.points if p.concurrency],
        "Requests a second": [(p.rate, p) for p in result.points if p.rate],
    }
    series = {name: points for name, points in kinds.items() if points}
    with figure(path, rows=len(series), columns=2) as grid:
        for (speed, latency), (name, points) in zip(grid, series.items(), strict=True):
            loads = [load for load, _ in points]
            speed.plot(loads, [p.tokens_per_s for _, p in points], "o-", label="Throughput")
            speed.plot(loads, [p.goodput_per_s for _, p in points], "x--", label="Goodput")
            for rank in ("p50", "p95", "p99"):
                values = [getattr(p.latency_s, rank, None) for _, p in points]
                latency.plot(loads, values, "o-", label=rank)
            for axes, unit in ((speed, "Tokens a second"), (latency, "Latency in seconds")):
                axes.set(xlabel=name, ylabel=unit, ylim=(0, None))
                axes.legend()


def _milliseconds(times: Percentiles | None) -> list[str]:
    return [f"{t * 1000:.0f}" for t in (times.p50, times.p95, times.p99)] if times else ["-"] * 3
