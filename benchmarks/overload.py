"""Goodput against load, with admission by deadline and without, and `/health` meanwhile."""

import argparse
import functools
import random
import threading
import time
from pathlib import Path

from benchmarks.bundles import stock_bundle
from benchmarks.harness import closed_loop, markdown_table
from benchmarks.launcher import Server
from benchmarks.levers import prompts
from gpt2run.console.plots import figure
from gpt2run.loadtest.results import Percentiles, Point, summarise
from gpt2run.loadtest.traffic import Json, Target, open_loop, poisson

REQUEST: Json = {"length": 64, "top_k": 40}
LOADS = (0.5, 1, 2, 3)


class Trial:
    def __init__(self, server: Server, seconds: float) -> None:
        self.server, self.target, self.seconds = server, Target(server.url), seconds
        self.prompts = prompts(6)
        self.peak = self._full_batches()
        self.pick = random.Random(0)
        self.health_s: list[float] = []

    @property
    def capacity(self) -> float:
        return self.peak / 64

    @property
    def deadline_s(self) -> float:
        return 2.5 * 16 / self.capacity

    def share_of_peak(self, point: Point) -> float:
        """The machine drifts, so the peak is measured on both sides of each run."""
        before, self.peak = self.peak, self._full_batches()
        return point.goodput_per_s / ((before + self.peak) / 2)

    def _request(self) -> Json:
        return REQUEST | {"prefix": next(self.prompts)}

    def _full_batches(self) -> float:
        return closed_loop(
            self.server.port, [self._request() for _ in range(32)], 16
        ).tokens_per_s()

    def run(self, load: float, admission: bool = True, kind: str = "Poisson") -> Point:
        pick, rate = self.pick, load * self.capacity
        offsets = list(poisson(rate, self.seconds, pick.randrange(2**32)))
        if kind == "bursts":  # the same arrivals, each second's within a tenth of it
            offsets = [int(offset) + offset % 1 / 10 for offset in offsets]
        arrivals, mixed = [], prompts(24)
        for offset in offsets:
            fields = self._request() | (
                {"deadline_ms": int(self.deadline_s * 1000)} if admission else {}
            )
            if kind == "mixed lengths":
                fields |= {
                    "prefix": " ".join(next(mixed).split()[: pick.randint(1, 20)]),
                    "length": pick.randint(16, 112),
                }
            arrivals.append((offset, functools.partial(self.target.generate, fields)))
        started_at = time.monotonic()
        samples = open_loop(arrivals)
        return summarise(samples, time.monotonic() - started_at, self.deadline_s)

    def probe_until(self, done: threading.Event) -> None:
        while not done.wait(0.05):
            started_at = time.monotonic()
            self.target.ask("/health")
            self.health_s.append(time.monotonic() - started_at)

    def health_p99_ms(self, work: functools.partial[object]) -> tuple[object, float]:
        done, self.health_s = threading.Event(), []
        prober = threading.Thread(target=self.probe_until, args=(done,))
        prober.start()
        try:
            result = work()
        finally:
            done.set()
            prober.join()
        return result, 1000 * Percentiles.of(self.health_s).p99

    def send_unbroken_text(self) -> None:
        for _ in range(20):
            for size, status in ((1_000_000, 400), (100_000, 200)):
                found, body = self.server.request("/tokenize", {"prompt": "a" * size})
                if found != status:
                    raise RuntimeError(body[:200])
            time.sleep(0.03)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="also plot goodput against load, into this file")
    options = parser.parse_args()
    with Server(model=stock_bundle()) as server:
        trial = Trial(server, options.seconds)
        print(f"peak {trial.peak:.0f} tokens/s; deadline {trial.deadline_s * 1000:.0f} ms")
        rows = []
        for kind in ["Poisson", "mixed lengths", "bursts"] * options.runs:
            point, health_ms = trial.health_p99_ms(functools.partial(trial.run, 3, True, kind))
            admitted = point.sent - point.refused
            rows.append(
                [
                    kind,
                    f"{point.good / admitted:.1%} of {admitted}",
                    f"{trial.share_of_peak(point):.0%}",
                    f"{point.refusal_s.p99 * 1000:.0f} ms",
                    f"{health_ms:.0f} ms",
                ]
            )
        header = [
            "At 3x capacity",
            "Whole and on time",
            "Goodput of peak",
            "Refusal p99",
            "/health p99",
        ]
        print(markdown_table(header, [*rows, ["target", "99%", "80%", "50 ms", "50 ms"]]))
        _, health_ms = trial.health_p99_ms(functools.partial(trial.send_unbroken_text))
        print(f"/health p99 while megabytes of unbroken text are refused: {health_ms:.0f} ms")

        if not options.plot:
            return
        with figure(options.plot) as ((axes,),):
            for admission, label in (
                (True, "Admission by deadline"),
                (False, "A bounded queue alone"),
            ):
                shares = []
                for load in LOADS:
                    shares.append(100 * trial.share_of_peak(trial.run(load, admission)))
                print(label, *(f"{load}x: {s:.0f}%" for load, s in zip(LOADS, shares, strict=True)))
                axes.plot(LOADS, shares, "o-", label=label)
            axes.set(xlabel="Load, as a multiple of capacity", ylabel="Goodput, % of peak", ylim=0)
            axes.legend()


if __name__ == "__main__":
    main()
