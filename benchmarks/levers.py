"""What the prefix cache, speculation and screening each give."""

import itertools
import shutil
from collections.abc import Iterator
from contextlib import ExitStack

import msgspec

from benchmarks.bundles import stock_bundle
from benchmarks.harness import closed_loop, markdown_table, ratio
from benchmarks.launcher import BUILD, Server
from benchmarks.models import stock_tokenizer
from gpt2run.loadtest.prompts import natural_prompts
from gpt2run.models.bundle.reader import read_manifest
from gpt2run.models.bundle.writer import write_manifest

ROUNDS = 7
WORK: dict[str, tuple[int, dict[str, int]]] = {  # the clients, and what each asks for
    "1 client, top-k 40": (1, {"length": 100, "top_k": 40}),
    "1 client, temperature 1": (1, {"length": 100, "temperature": 1}),
    "1 client, greedy": (1, {"length": 100, "temperature": 0}),
    "16 clients, top-k 40": (16, {"length": 100, "top_k": 40}),
}


def prompts(tokens: int) -> Iterator[str]:
    tokenizer = stock_tokenizer()
    return natural_prompts(lambda text: len(tokenizer.encode(text)), tokens, seed=1)


def without_screen() -> str:
    folder = shutil.copytree(stock_bundle(), BUILD / "bundles" / "unscreened", dirs_exist_ok=True)
    write_manifest(folder, msgspec.structs.replace(read_manifest(folder), files={}))
    return str(folder)


def main() -> None:
    with ExitStack() as stack:
        ours, *others = (
            stack.enter_context(Server(**{"model": stock_bundle()} | settings))
            for settings in ({}, {"speculation": False}, {"model": without_screen()})
        )
        rows, short, equal, compared = [], prompts(12), 0, 0
        for title, (clients, fields) in WORK.items():
            seconds: dict[Server, list[float]] = {server: [] for server in (ours, *others)}
            for seed in range(ROUNDS):
                requests = [fields | {"prefix": next(short), "seed": seed} for _ in range(clients)]
                texts = []
                for server in reversed(seconds) if seed % 2 else seconds:
                    load = closed_loop(server.port, requests, clients)
                    seconds[server].append(load.seconds)
                    texts.append([reply.json()["text"] for reply in load.replies])
                equal += sum(len(set(each)) == 1 for each in zip(*texts, strict=True))
                compared += clients
            gains = (sum(seconds[other]) / sum(seconds[ours]) for other in others)
            rows.append([title, *(f"{gain:.2f}" for gain in gains)])
        print(markdown_table(["100 tokens", "Speculation's gain", "Screening's gain"], rows))
        print(f"{equal} of {compared} texts are the same with each lever on and off.")

        def time(prefix: str, **fields: int) -> float:
            return closed_loop(ours.port, [{"prefix": prefix, "length": 1} | fields], 1).seconds

        long = prompts(800)
        first, again, four = zip(
            *(
                (time(text), time(text), time(next(long), nsamples=4))
                for text in itertools.islice(long, 5)
            ),
            strict=True,
        )
        print(f"An 800-token prompt again, over the first time: {ratio(again, first):.3f}")
        print(f"Four samples of one, over one: {ratio(four, first):.2f}")


if __name__ == "__main__":
    main()
