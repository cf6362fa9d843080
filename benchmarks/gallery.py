"""What a gallery of 10,000 items adds to the start, and how soon its pages come."""

import compileall
import csv
import itertools
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

from benchmarks.bundles import stock_bundle
from benchmarks.harness import Spread, markdown_table, ratio
from benchmarks.launcher import ROOT, Server
from benchmarks.startup import first_token_s

ITEMS, ROUNDS = 10_000, 15
TEMPLATE = """
prompt = "{style}:"
pattern = ' (?P<name>[^.]+)[.] (?P<description>[^.]+[.])'
banned = ["hemlock", "damn*"]
fields.style.allowed = ["Cursed", "Healing", "Silly"]
"""


def write_templates(folder: Path) -> list[Path]:
    """One without the gallery, and one with it."""
    with (ROOT / "examples/potions.csv").open() as source, (folder / "items.csv").open("w") as out:
        header, *rows = csv.reader(source)
        numbered = zip(range(ITEMS), itertools.cycle(rows))
        csv.writer(out).writerows([header, *([a, f"{b} {n}", c] for n, (a, b, c) in numbered)])
    (folder / "plain.toml").write_text(TEMPLATE)
    (folder / "curated.toml").write_text(TEMPLATE + 'page.items = "items.csv"')
    return [folder / "plain.toml", folder / "curated.toml"]


def main() -> None:
    compileall.compile_dir(ROOT / "src", quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        launches = [
            partial(Server, model=stock_bundle(), template=template, link_key="k" * 32)
            for template in write_templates(Path(folder))
        ]
        starts: list[list[float]] = [[], []]
        for number in range(1 + ROUNDS):  # The first warms up, and every other one runs backwards.
            for which in (number % 2, ~number % 2):
                starts[which].append(first_token_s(launches[which], "/", {"length": 1}))
        pages_ms = defaultdict(list)
        for _ in range(5):
            with launches[1]() as server:
                for path in ("/items/random", "/gallery", "/gallery?page=300"):
                    asked_at = time.monotonic()
                    if server.request(path)[0] != 200:
                        raise RuntimeError(f"{path} failed")
                    pages_ms[path].append(1000 * (time.monotonic() - asked_at))
    rows = [
        ["The start, over one without (at most 1.10)", f"{ratio(starts[1][1:], starts[0][1:]):.2f}"]
    ]
    rows += ([f"The first {path}, ms", f"{Spread.of(each):.0f}"] for path, each in pages_ms.items())
    print(markdown_table(["", "Result"], rows))


if __name__ == "__main__":
    main()
