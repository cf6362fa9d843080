"""Goodput, timeliness and the cost of a refusal, at three times the server's capacity."""

import json
import random
import time

import click

from benchmarks.arrivals import Answer, send_all
from benchmarks.bundles import stock_bundle
from benchmarks.harness import markdown_table
from benchmarks.launcher import Server
from benchmarks.levers import prompts
from gpt2run.loadtest.results import Percentiles
from gpt2run.loadtest.traffic import poisson

LOAD, CLIENTS, LENGTH = 3, 16, 64
PEAK_S = 10
KINDS = ("Poisson", "mixed lengths", "bursts")


def steady_rate(good: list[Answer], start_s: float, end_s: float) -> float:
    """The new tokens a second of the replies that ended in that part of a run.

    A batch's replies end together, so the part is counted from one ending to another.
    """
    ends = [(each.answered_s, _tokens(each)) for each in good]
    before = [at_s for at_s, _ in ends if at_s <= start_s]
    inside = [(at_s, tokens) for at_s, tokens in ends if start_s < at_s <= end_s]
    return sum(tokens for _, tokens in inside) / (max(inside)[0] - max(before))


def _tokens(answer: Answer) -> int:
    return json.loads(answer.body)["usage"]["completion_tokens"]


class Trial:
    def __init__(self, server: Server, seconds: float) -> None:
        self.port, self.seconds = server.port, seconds
        self.short, self.long, self.pick = prompts(6), prompts(24), random.Random(0)
        self.peak = self._peak()

    def _request(self) -> dict[str, object]:
        return {"prefix": next(self.short), "length": LENGTH, "top_k": 40}

    def _peak(self) -> float:
        """What 16 clients get, once their requests are spread over the batch."""
        starts = [(number / CLIENTS, self._request()) for number in range(CLIENTS)]
        return steady_rate(send_all(self.port, starts, PEAK_S), 2.5, PEAK_S)

    def run(self, kind: str) -> list[str]:
        capacity, pick = self.peak / LENGTH, self.pick
        deadline_s, arrivals = 2.5 * CLIENTS / capacity, []
        for at_s in poisson(LOAD * capacity, self.seconds, pick.randrange(2**32)):
            fields = self._request() | {"deadline_ms": int(deadline_s * 1000)}
            if kind == "mixed lengths":
                words = next(self.long).split()[: pick.randint(1, 20)]
                fields |= {"prefix": " ".join(words), "length": pick.randint(16, 112)}
            # In bursts, each second's arrivals come within a tenth of it.
            arrivals.append((int(at_s) + at_s % 1 / 10 if kind == "bursts" else at_s, fields))
        cpu_s = time.process_time()
        answers = send_all(self.port, arrivals)
        cores = (time.process_time() - cpu_s) / self.seconds
        refused = [each for each in answers if each.status == 429 and each.seconds < deadline_s / 2]
        good = [
            each
            for each in answers
            if each.status == 200 and each.seconds <= deadline_s
            if json.loads(each.body)["finish_reason"] == "length"
        ]
        # The machine drifts, so the peak is measured on both sides of each run.
        before, self.peak = self.peak, self._peak()
        goodput = steady_rate(good, deadline_s, self.seconds) / ((before + self.peak) / 2)
        admitted = len(answers) - len(refused)
        refusal_ms = 1000 * Percentiles.of([each.seconds for each in refused]).p99
        timely = f"{len(good) / admitted:.1%} of {admitted}"
        return [kind, timely, f"{goodput:.0%}", f"{refusal_ms:.0f} ms", f"{cores:.3f}"]


@click.command(help=__doc__)
@click.option("--seconds", default=20.0, show_default=True)
@click.option("--runs", default=3, show_default=True)
@click.option("--revision", default="", help="Measure this commit instead.")
def main(seconds: float, runs: int, revision: str) -> None:
    with Server(revision, model=stock_bundle(revision)) as server:
        trial = Trial(server, seconds)
        print(f"{CLIENTS} clients get {trial.peak:.0f} tokens a second.")
        rows = sorted(trial.run(kind) for kind in KINDS * runs)
    header = ["Arrivals", "Whole and on time", "Goodput", "Refusal p99", "The generator's cores"]
    print(markdown_table(header, rows))


if __name__ == "__main__":
    main()
