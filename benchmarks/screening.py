"""Whether screening changes any token: the same draws with it and without, on both real models."""

import itertools
import random
from collections.abc import Iterator
from pathlib import Path

import click

from benchmarks.bundles import smollm2_bundle, stock_bundle
from benchmarks.harness import markdown_table
from benchmarks.launcher import ROOT
from gpt2run.engine.types import Draw, Span
from gpt2run.sampling import Sampling
from gpt2run.text.tokenizer import Tokenizer
from tests.support.backends import screened_so_far, screening_backend_for

WINDOW, SPAN = 256, 64
SAMPLINGS = {
    "Greedy": Sampling(0),
    "Temperature 0.7": Sampling(0.7),
    "Temperature 1": Sampling(1),
    "Temperature 1.5": Sampling(1.5),
    "Top-k 40 at 0.7": Sampling(0.7, 40),
    "Top-k 5 at 2": Sampling(2, 5),
    "Top-k 50 and top-p 0.9": Sampling(1, 50, 0.9),
    "Min-p 0.05": Sampling(1, min_p=0.05),
}


def windows(files: list[Path], tokenizer: Tokenizer, chance: random.Random) -> Iterator[list[int]]:
    """From each file in turn, and then from random tokens."""
    texts = [tokenizer.encode(file.read_text("utf-8")) for file in files]
    texts.append(chance.choices(range(30_000), k=100_000))
    for ids in itertools.cycle(texts):
        yield ids[(start := chance.randrange(len(ids) - WINDOW)) : start + WINDOW]


def compare(bundle: Path, files: list[Path], draws: int) -> list[list[str]]:
    """Each place of each text gets a draw of its own."""
    chance = random.Random(0)
    with screening_backend_for(bundle) as backend:
        texts, lines = windows(files, Tokenizer(backend.bundle.vocabulary), chance), []
        for title, sampling in SAMPLINGS.items():
            before, different = screened_so_far(), 0
            for ids in itertools.islice(texts, -(-draws // WINDOW // len(SAMPLINGS))):
                for at in range(0, WINDOW, SPAN):
                    fed = ids[at : at + SPAN]
                    span = Span(0, at, fed, tuple(Draw(sampling, chance.random()) for _ in fed))
                    # A span that wants log-probabilities gets the whole layer.
                    on, off = (backend.run([span._replace(top_logprobs=n)]) for n in (None, 0))
                    different += sum(map(int.__ne__, on[0].token_ids, off[0].token_ids))
            screened, logits = (
                now - then for now, then in zip(screened_so_far(), before, strict=True)
            )
            lines.append([title, f"{screened:,}", f"{different:,}", f"{logits / screened:,.0f}"])
    return lines


@click.command(help=__doc__)
@click.argument("texts", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--draws", default=200_000, show_default=True, help="For each model.")
def main(texts: tuple[Path, ...], draws: int) -> None:
    files = [*texts, ROOT / "docs/reference/api.md", ROOT / "src" / "gpt2run" / "settings.py"]
    lines = [
        [model, *line]
        for model, bundle in (("GPT-2", stock_bundle()), ("SmolLM2", smollm2_bundle()))
        for line in compare(bundle, files, draws)
    ]
    header = ["Model", "Sampling", "Screened draws", "Other tokens", "Exact logits in a draw"]
    print(markdown_table(header, lines))


if __name__ == "__main__":
    main()
