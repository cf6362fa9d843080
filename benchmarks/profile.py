"""Where a step's time goes, for one client, for sixteen and in prefill. It leaves HTTP out."""

import ctypes
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import click

from benchmarks.bundles import smollm2_bundle, stock_bundle
from benchmarks.harness import markdown_table
from benchmarks.models import tokenizer_of
from benchmarks.peers.work import Work
from benchmarks.rows import ROWS, Row
from gpt2run.backend.native import c_api
from gpt2run.engine.loop import Engine
from gpt2run.engine.types import Job, ModelCard
from gpt2run.host import machine
from gpt2run.runner.dispatcher import Dispatcher
from gpt2run.sampling import Sampling
from gpt2run.settings import load_settings
from tests.support.backends import fetched

PARTS = ("Products", "Attention", "Output layer", "Sampling")  # as in kernels/profile.h
PROFILED_ROWS = [row for row in ROWS if row.main or row.name == "unfiltered"]


class Clocks:
    """The kernels' own clocks, and one around every run of a session."""

    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        self._library, self._threads, self._session_s = library, threads, 0.0
        api: Any = c_api._api()
        run = api.TF_SessionRun

        def timed_run(*arguments: object) -> None:
            started_at = time.perf_counter()
            run(*arguments)
            self._session_s += time.perf_counter() - started_at

        api.TF_SessionRun = timed_run

    def read(self) -> dict[str, float]:
        """Seconds so far. Work counts as a share of all the threads, so the parts add up."""
        elapsed, worked = ((ctypes.c_int64 * len(PARTS))() for _ in range(2))
        self._library.gpt2run_profile(elapsed, worked)
        parts = {name: ns / 1e9 / self._threads for name, ns in zip(PARTS, worked, strict=True)}
        kernels_s, now = sum(elapsed) / 1e9, time.perf_counter()
        return parts | {
            "Threads waiting": kernels_s - sum(parts.values()),
            "TensorFlow": self._session_s - kernels_s,
            "Python": now - self._session_s,
            "In all": now,
        }


def run(engine: Engine, model: ModelCard, work: Work, seed: int) -> int:
    """Returns the steps that it took."""
    before = engine.rounds
    for client, prompt in enumerate(work.prompt_ids):
        sampling = Sampling(work.temperature, work.top_k, work.top_p, seed=100 * seed + client)
        engine.submit(Job([prompt], work.new_tokens, sampling), model)
    while not engine.idle:
        engine.run_round()
    return engine.rounds - before


def profile(bundle: Path, rows: list[Row], kernels: str, rounds: int) -> list[dict[str, float]]:
    """For each row, the median of each part's milliseconds in a step."""
    settings = {"model": str(bundle), "precision": "int8", "kernels": kernels}
    catalogue, tokenizer = fetched(**settings), tokenizer_of(bundle)
    card, device = catalogue.entries[catalogue.default].card, catalogue.device
    engine = Dispatcher(catalogue, load_settings(**settings)).engine
    assert device.kernels
    clocks, found = Clocks(device.kernels.load(), device.threads), []
    for row in rows:
        times: dict[str, list[float]] = defaultdict(list)
        for number in range(1 + rounds):  # The first one warms up.
            work = row.work(tokenizer, number)
            before, steps, after = clocks.read(), run(engine, card, work, number), clocks.read()
            for part in after:
                times[part].append(1000 * (after[part] - before[part]) / steps)
        found.append({part: statistics.median(each[1:]) for part, each in times.items()})
    return found


@click.command(help=__doc__)
@click.option("--kernels", default="auto", show_default=True)
@click.option("--rounds", default=9, show_default=True)
def main(kernels: str, rounds: int) -> None:
    lines = []
    for model, bundle in (("GPT-2", stock_bundle()), ("SmolLM2", smollm2_bundle())):
        found = profile(bundle, PROFILED_ROWS, kernels, rounds)
        for row, parts in zip(PROFILED_ROWS, found, strict=True):
            lines.append([f"{model}: {row.title}", *(f"{ms:.2f}" for ms in parts.values())])
    print(f"Milliseconds in a step, on {machine.cpu_name()} with the kernels `{kernels}`.\n")
    print(markdown_table(["Work", *parts], lines))


if __name__ == "__main__":
    main()
