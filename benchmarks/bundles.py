"""The bundles that benchmarks serve. Each is made once, in a process of its own."""

import subprocess
from pathlib import Path

from benchmarks.launcher import BUILD, GPT2RUN
from benchmarks.models import random_355m, random_qwen, smollm2, stock_model


def bundle_of(source: Path, name: str) -> Path:
    target = BUILD / "bundles" / name
    if not target.exists():
        subprocess.run(
            [*GPT2RUN, "prepare", source, "--out", target, "--precision=int8"], check=True
        )
    return target


def stock_bundle() -> Path:
    return bundle_of(stock_model(), "124m")


def smollm2_bundle() -> Path:
    return bundle_of(smollm2(), "smollm2")


def qwen_bundle() -> Path:
    return bundle_of(random_qwen(), "qwen")


def bundle_355m() -> Path:
    return bundle_of(random_355m(), "355m")
