"""The memory bandwidth that bounds one sequence's speed: `python -m benchmarks.bandwidth`."""

import os
import subprocess
import tempfile
from pathlib import Path

from gpt2run.host import machine

SOURCE = Path(__file__).with_suffix(".c")


def read_bytes_per_s(threads: int) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch) / "bandwidth"
        compiler = os.environ.get("CC", "cc").split()
        flags = ["-O2", "-march=native", "-pthread"]
        subprocess.run([*compiler, *flags, SOURCE, "-o", program], check=True)
        return float(subprocess.check_output([program, str(threads)], timeout=120))


if __name__ == "__main__":
    print(f"{read_bytes_per_s(machine.default_threads()) / 1e9:.1f} GB/s")
