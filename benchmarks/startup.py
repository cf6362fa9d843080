"""Launch to first token from a 124M bundle, beside `import tensorflow` and llama-server."""

import compileall
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import llama_server
from benchmarks.bundles import stock_bundle
from benchmarks.footprint import evict
from benchmarks.harness import Spread, markdown_table, ratio
from benchmarks.launcher import ROOT, Server, Service
from gpt2run.host import machine

ROUNDS, COLD_ROUNDS = 5, 2
IMPORT = "import tensorflow"
PROMPT = "Once upon a time"


def import_s() -> float:
    started_at = time.monotonic()
    subprocess.run([sys.executable, "-c", IMPORT], capture_output=True, check=True)
    return time.monotonic() - started_at


def first_token_s(launch: Callable[[], Service], path: str, fields: object) -> float:
    started_at = time.monotonic()
    with launch() as server:
        server.json(path, fields)
        return time.monotonic() - started_at


def main() -> None:
    bundle = stock_bundle()
    compileall.compile_dir(ROOT / "src", quiet=1)  # as pip and the image's build do
    files = [bundle, ROOT / "src", Path(sysconfig.get_path("purelib"))]
    request = {"prefix": PROMPT, "length": 1}
    timers = {
        IMPORT: import_s,
        "gpt2run": lambda: first_token_s(lambda: Server(model=bundle), "/generate", request),
    }
    if binary := llama_server.program():
        folder = llama_server.model_folder()
        files += [folder, binary.parents[1] / "lib"]
        timers["llama-server, 4 slots"] = lambda: first_token_s(
            lambda: llama_server.start(binary, folder, machine.default_threads(), 4),
            "/completion",
            {"prompt": PROMPT, "n_predict": 1},
        )
    warm: dict[str, list[float]] = {name: [] for name in timers}
    cold: dict[str, list[float]] = {name: [] for name in timers}
    for number in range(1 + ROUNDS + COLD_ROUNDS):  # the first fills the page cache
        for name, timer in timers.items():
            if number > ROUNDS:
                evict(files)
            (cold if number > ROUNDS else warm)[name] += [timer()][:number]
    rows = [
        [
            name,
            *(
                f"{x:.2f}"
                for s in (warm, cold)
                for x in (Spread.of(s[name]), ratio(s[name], s[IMPORT]))
            ),
        ]
        for name in timers
    ]
    header = [
        "",
        "Seconds",
        "Of the import (at most 0.25)",
        "Out of the page cache",
        "Of the import",
    ]
    print(markdown_table(header, rows))


if __name__ == "__main__":
    main()
