"""Runs one row: a trial that picks each peer's set-up, then rounds in which all take turns."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from benchmarks.contenders import US, PeerProcess, time_ours
from benchmarks.harness import Spread, ratio
from benchmarks.peers.work import Work
from benchmarks.rows import Row
from gpt2run.text.tokenizer import Tokenizer

TRIALS = 2  # the first one also warms up


@dataclass
class Turns:
    """One contender's times on one row, a value for each round."""

    title: str
    setup: str = ""
    seconds: list[float] = field(default_factory=list)
    first_token_s: list[float] = field(default_factory=list)  # measured for one client only


@dataclass(frozen=True)
class Result:
    row: Row
    turns: dict[str, Turns]  # by contender, ours first

    def tokens_per_s(self, name: str) -> Spread:
        tokens = self.row.clients * self.row.new_tokens
        return Spread.of(tokens / seconds for seconds in self.turns[name].seconds)

    def lead_over(self, name: str) -> Spread:
        theirs = self.turns[name].seconds
        return ratio(theirs, self.turns[US].seconds[: len(theirs)])


def run_row(
    row: Row,
    ports: Mapping[str, int],
    peers: Sequence[Sequence[PeerProcess]],
    tokenizer: Tokenizer,
    rounds: int,
    fewer_rounds: Mapping[str, int] | None = None,
) -> Result:
    """`ports` names our servers, the current one first. `peers` holds, for each peer, a process
    for each of its set-ups.

    Those named in `fewer_rounds` take part in that many of the first rounds only.
    """
    trial = row.shortened().work(tokenizer, rounds)
    timers: dict[str, Callable[[Work], float]] = {
        name: partial(time_ours, port) for name, port in ports.items()
    }
    turns = {name: Turns(name) for name in ports}
    for processes in peers:
        chosen = _fastest(processes, trial)
        timers[chosen.peer.name] = chosen.time
        turns[chosen.peer.name] = Turns(chosen.peer.title, chosen.setup.name)
    for name in ports:
        timers[name](trial)

    for number in range(rounds):
        work, other = row.work(tokenizer, number), row.work(tokenizer, rounds + 1 + number)
        names = [name for name in timers if number < (fewer_rounds or {}).get(name, rounds)]
        # Every other round runs backwards, so that a steady drift favours nobody.
        for name in reversed(names) if number % 2 else names:
            turns[name].seconds.append(timers[name](work))
            if row.new_tokens == 1:
                turns[name].first_token_s.append(turns[name].seconds[-1])
            elif row.clients == 1:
                turns[name].first_token_s.append(timers[name](replace(other, new_tokens=1)))
        times = ", ".join(f"{turns[name].title} {turns[name].seconds[-1]:.2f} s" for name in names)
        print(f"{row.name} {number + 1}/{rounds}: {times}", file=sys.stderr)
    return Result(row, turns)


def _fastest(processes: Sequence[PeerProcess], trial: Work) -> PeerProcess:
    batched = len(trial.prompts) > 1
    fitting = [process for process in processes if batched or not process.setup.batches_only]
    repeats = TRIALS if len(fitting) > 1 else 1
    times = [(process.time(trial), process) for _ in range(repeats) for process in fitting]
    return min(times, key=lambda timed: timed[0])[1]
