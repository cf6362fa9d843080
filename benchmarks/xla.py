"""Rehearses the GPU path with XLA on the CPU: the time to compile, and float16's KL."""

import argparse
import os
import time
from pathlib import Path

# Or XLA may skip a rounding to float16 that a GPU would make.
os.environ["XLA_FLAGS"] = "--xla_allow_excess_precision=false"

from benchmarks.models import stock_model
from benchmarks.quality import kl_from_float32, prose
from tests.support.backends import backend_for

STARTUP_BUDGET_S = 240


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="text to measure the KL on")
    text = parser.parse_args().text.read_text("utf-8")
    with backend_for(stock_model(), precision="float16", xla=False, max_batch=1):
        pass  # converts the model, which is no part of compiling
    started_at = time.monotonic()
    with backend_for(stock_model(), "float16-xla", max_batch=16) as backend:
        seconds = time.monotonic() - started_at
        print(f"all warm in {seconds:.0f} s, {seconds / STARTUP_BUDGET_S:.0%} of the budget")
        kl = kl_from_float32(backend, stock_model(), prose(backend, text))
        print(f"KL from float32: {kl:.6f} (target: 0.005)")


if __name__ == "__main__":
    main()
