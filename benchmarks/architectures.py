"""SmolLM2-135M beside GPT-2 124M, both through HTTP: their speeds, and their starts."""

import compileall
from contextlib import ExitStack

import click

from benchmarks.bundles import smollm2_bundle, stock_bundle
from benchmarks.contenders import time_ours
from benchmarks.harness import Spread, markdown_table, ratio
from benchmarks.launcher import ROOT, Server
from benchmarks.models import tokenizer_of
from benchmarks.rows import ROWS
from benchmarks.startup import PROMPT, first_token_s

FIRST_REQUESTS = {
    "/generate": {"prefix": PROMPT, "length": 1},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 1},
}


@click.command(help=__doc__)
@click.option("--rounds", default=9, show_default=True)
def main(rounds: int) -> None:
    bundles = [stock_bundle(), smollm2_bundle()]
    tokenizers, lines = list(map(tokenizer_of, bundles)), []
    # The first round warms up, and every other one runs backwards.
    turns = [(number, which) for number in range(1 + rounds) for which in (number % 2, ~number % 2)]

    def add(title: str, seconds: list[list[float]]) -> None:
        gpt2, smollm2 = (each[1:] for each in seconds)
        times = (f"{Spread.of(each).median:.3f}" for each in (gpt2, smollm2))
        lines.append([title, *times, f"{ratio(gpt2, smollm2):.2f}"])

    with ExitStack() as stack:
        servers = [stack.enter_context(Server(model=bundle)) for bundle in bundles]
        for row in (row for row in ROWS if row.main):
            seconds: list[list[float]] = [[], []]
            for number, which in turns:
                work = row.work(tokenizers[which], number)
                seconds[which].append(time_ours(servers[which].port, work))
            add(row.title, seconds)
    compileall.compile_dir(ROOT / "src", quiet=1)
    for path, fields in FIRST_REQUESTS.items():
        seconds = [[], []]
        for _, which in turns:
            seconds[which].append(
                first_token_s(lambda n=which: Server(model=bundles[n]), path, fields)
            )
        add(f"Launch to the first token of {path}", seconds)
    print(markdown_table(["Work", "GPT-2, s", "SmolLM2, s", "SmolLM2's speed, of GPT-2's"], lines))


if __name__ == "__main__":
    main()
