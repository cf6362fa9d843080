"""int8's KL from float32 on 2,048 positions of a text, beside what `prepare` records."""

import argparse
import statistics
from pathlib import Path

from benchmarks.harness import markdown_table
from gpt2run.backend.base import SessionBackend
from gpt2run.backend.scores import mean_kl
from gpt2run.text.tokenizer import Tokenizer
from tests.support.backends import all_logits, backend_for


def kl_from_float32(backend: SessionBackend, source: Path | str, text: str) -> float:
    token_ids = Tokenizer(backend.bundle.vocabulary).encode(text)[:2048]
    windows = [token_ids[at : at + backend.n_ctx] for at in range(0, len(token_ids), backend.n_ctx)]
    with backend_for(source, "float32", max_batch=1) as exact:
        return statistics.mean(
            mean_kl(all_logits(exact, w), all_logits(backend, w)) for w in windows
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("sources", nargs="+")
    options, rows = parser.parse_args(), []
    for source in options.sources:
        with backend_for(source, precision="int8", max_batch=1) as backend:
            kl = kl_from_float32(backend, source, options.text.read_text("utf-8"))
            rows.append([source, f"{kl:.4f}", f"{backend.bundle.manifest.kl:.4f}"])
    print(markdown_table(["Model", "KL on the text", "KL that prepare records"], rows))


if __name__ == "__main__":
    main()
