"""The bundles that benchmarks serve. Each is made once, in a process of its own."""

import os
import subprocess
from pathlib import Path

from benchmarks.launcher import BUILD, command_at
from benchmarks.models import random_355m, random_qwen, smollm2, stock_model


def bundle_of(source: Path, name: str, revision: str = "") -> Path:
    """An earlier commit makes its own, since it cannot read a later format."""
    target = BUILD / "bundles" / revision / name
    if not target.exists():
        program, variables = command_at(revision)
        command = [*program, "prepare", source, "--out", target, "--precision=int8"]
        subprocess.run(command, env=os.environ | variables, check=True)
    return target


def stock_bundle(revision: str = "") -> Path:
    return bundle_of(stock_model(), "124m", revision)


def smollm2_bundle() -> Path:
    return bundle_of(smollm2(), "smollm2")


def qwen_bundle() -> Path:
    return bundle_of(random_qwen(), "qwen")


def bundle_355m() -> Path:
    return bundle_of(random_355m(), "355m")
