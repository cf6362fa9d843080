"""The time and memory of `gpt2run prepare` at each size with random weights, on 9 GB of disk."""

import multiprocessing
import os
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks.harness import markdown_table
from benchmarks.launcher import BUILD, GPT2RUN
from benchmarks.models import add_stock_tokenizer
from tests.support.models import tiny_shape, write_transformers

SIZES = {"124M": (768, 12), "355M": (1024, 24), "774M": (1280, 36), "1558M": (1600, 48)}


def main() -> None:
    BUILD.mkdir(parents=True, exist_ok=True)
    results = {}
    for name, (width, layers) in SIZES.items():
        shape = tiny_shape(width, width // 64, layers, n_ctx=1024, n_vocab=50257)
        with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
            source = Path(scratch) / "source"
            # A child's peak starts from its parent's, so this process must never hold the weights.
            writer = multiprocessing.Process(target=write_transformers, args=(source, shape))
            writer.start()
            writer.join()
            add_stock_tokenizer(source)
            os.sync()
            started_at = time.monotonic()
            command = [*GPT2RUN, "prepare", source, "--out", f"{scratch}/out", "--precision=int8"]
            with subprocess.Popen(
                command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            ) as child:
                _, status, usage = os.wait4(child.pid, 0)
            if status:
                raise RuntimeError(f"prepare failed for {name}")
            results[name] = (
                shape.parameters * 4e-6,
                time.monotonic() - started_at,
                usage.ru_maxrss * 1024e-6,
            )
    rows = [
        [
            name,
            *(
                f"{v:.0f} ({v / base:.1f}x)"
                for v, base in zip(values, results["124M"], strict=True)
            ),
        ]
        for name, values in results.items()
    ]
    print(markdown_table(["Model", "Weights, MB", "Time, s", "Peak memory, MB"], rows))


if __name__ == "__main__":
    main()
