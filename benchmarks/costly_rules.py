"""A small request and `/health` beside requests whose rules are as costly as the limits allow.

The server has 512 MiB, and its KV cache is filled first. With --fuzz, the rules are random.
"""

import itertools
import json
import random
import statistics
import string
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import click

from benchmarks.bundles import stock_bundle
from benchmarks.fairness import LIMIT_BYTES, Beside, beside
from benchmarks.footprint import limited
from benchmarks.harness import markdown_table
from benchmarks.launcher import Server
from benchmarks.random_rules import random_regex, random_schema

Json = dict[str, Any]
SAMPLES = {"nsamples": 16, "length": 100}
HOT = {"nsamples": 16, "length": 30, "temperature": 2}  # The fuzzer sends these too.
KEEP_UP_S = 1.5  # A request is sent again and again for this long, or a quick 400 would not count.


def schema(value: Json) -> Json:
    return SAMPLES | {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


def nested(depth: int) -> Json:
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def words(count: int, seed: int) -> list[str]:
    pick = random.Random(seed)
    return [
        "".join(pick.choices(string.ascii_lowercase, k=pick.randint(6, 10))) for _ in range(count)
    ]


def chinese(seed: int) -> str:
    return "".join(map(chr, random.Random(seed).choices(range(0x4E00, 0x9FFF), k=100_000)))


def without_template() -> dict[str, Callable[[int], Json]]:
    """Each gives the n-th request of its kind."""
    chat = {"path": "/v1/chat/completions"}
    system = [{"role": "system", "content": " a" * 1012}, {"role": "user", "content": "hi"}]
    ligatures = [{"role": "user", "content": "\ufdfa" * 99_990 + "\uff35ser:"}] * 3
    broken = [nested(130), {"const": "\ud800"}, {"maximum": 10**400}]
    return {
        "Nested repeats": lambda n: SAMPLES | {"regex": "(?P<a> of|~((x{300}){300}){300})"},
        "A new huge repeat each time": lambda n: {"regex": f"x{{{10**6 + n}}}", "length": 0},
        "A long forced text": lambda n: SAMPLES | {"regex": "x{50000}"},
        "A pattern with many states": lambda n: SAMPLES | {"regex": ".*[aeiou].{20}q{900}"},
        "Repeats of overlapping classes": lambda n: (
            HOT | {"regex": r"(?:(?:[^ ]*(?:\d\w+\Se)*[^ ]{5})){60}" * 108}
        ),
        "A schema for a URI": lambda n: schema({"type": "string", "format": "uri"}) | HOT,
        "A schema's long pattern": lambda n: schema({"type": "string", "pattern": "a?" * 16000}),
        "1,500 patternProperties": lambda n: schema(
            {"patternProperties": {f"^{at}$": {} for at in range(n, n + 1500)}}
        ),
        "Deep and broken schemas": lambda n: schema(broken[n % 3]),
        "2,000 bans of 245 stars": lambda n: (
            SAMPLES | {"bad_words": [f"{'*' * 245}{word}" for word in words(2000, n)]}
        ),
        "2,000 bans of 8 wildcards": lambda n: (
            SAMPLES
            | {"bad_words": [f"{word} " + "*".join(word[:6]) + " *" for word in words(2000, n)]}
        ),
        "32 stops that nearly match": lambda n: (
            SAMPLES
            | {"stop": [" a" * 127 + chr(200 + at) for at in range(32)], "logit_bias": {257: 100}}
        ),
        "A context shift at every step": lambda n: (
            chat
            | {
                "messages": system,
                "context_shift": True,
                "n": 64,
                "deadline_ms": None,
                "max_tokens": 40,
            }
        ),
        "Ligatures and a lookalike marker": lambda n: chat | {"messages": ligatures},
    }


def under_many_bans() -> dict[str, Callable[[int], Json]]:
    return {
        "26,000 bans and a long prefix": lambda n: {
            "prefix": " ".join(words(12_000, n + 1))[:100_000],
            "length": 1,
        },
        "26,000 bans and three long prompts": lambda n: {
            "path": "/v1/completions",
            "prompt": [" ".join(words(12_000, 3 * n + at + 1))[:100_000] for at in range(3)],
        },
        "26,000 bans and three Chinese prompts": lambda n: {
            "path": "/v1/completions",
            "prompt": [chinese(3 * n + at) for at in range(3)],
        },
        "26,000 bans, a long prefix and 64 items": lambda n: {
            "prefix": chinese(n),
            "nsamples": 64,
            "length": 1,
        },
        "26,000 bans and the caller's own": lambda n: SAMPLES | {"bad_words": words(2000, n + 1)},
    }


def encoded(request: Callable[[int], Json], count: int = 12) -> list[tuple[str, bytes]]:
    """They are made beforehand, so that making them takes no time from the server or the probes."""
    paths = [(fields.pop("path", "/"), fields) for fields in map(request, range(count))]
    return [(path, json.dumps(fields, ensure_ascii=path == "/").encode()) for path, fields in paths]


def keep_up(requests: list[tuple[str, bytes]], statuses: set[int], server: Server) -> None:
    until = time.monotonic() + KEEP_UP_S
    for path, body in itertools.cycle(requests):
        statuses.add(server.request(path, body)[0])
        if time.monotonic() > until:
            return


def fill_the_kv_cache(server: Server) -> None:
    prompts = [f"{number}{' a' * 900}" for number in range(12)]
    with ThreadPoolExecutor(12) as pool:
        list(pool.map(lambda text: server.json("/v1/completions", {"prompt": text}), prompts))


def rows(server: Server, kinds: dict[str, Callable[[int], Json]], runs: int) -> Iterator[list[str]]:
    fill_the_kv_cache(server)
    for name, request in kinds.items():
        statuses: set[int] = set()
        plain, found = list[Beside](), list[Beside]()
        for _ in range(runs):
            plain.append(beside(server, partial(keep_up, encoded(lambda _: dict(SAMPLES)), set())))
            found.append(beside(server, partial(keep_up, encoded(request), statuses)))
        ratio = statistics.median(a.small_s / b.small_s for a, b in zip(found, plain, strict=True))
        _, _, health_s, memory_mb = map(max, zip(*found, strict=True))
        answers = ", ".join(map(str, sorted(statuses)))
        yield [name, answers, f"{ratio:.2f}", f"{1000 * health_s:.0f}", f"{memory_mb:.0f}"]


def fuzz(server: Server, seconds: float, seed: int) -> None:
    """Prints each request that sets a record, or that gets anything but 200 or 400."""
    fill_the_kv_cache(server)
    plain_s = beside(server, partial(keep_up, encoded(lambda _: dict(SAMPLES)), set())).small_s
    pick, until, worst = random.Random(seed), time.monotonic() + seconds, [0.0] * 3
    counts: dict[int, int] = {}

    def send(batch: list[Json], server: Server) -> None:
        for fields in batch:
            status, body = server.request("/", fields)
            counts[status] = counts.get(status, 0) + 1
            if status not in (200, 400):
                print(status, body[:200], json.dumps(fields)[:2000])

    while time.monotonic() < until:
        sizes = {"nsamples": pick.choice([1, 16]), "length": pick.choice([4, 30]), "temperature": 2}
        batch = [{"regex": random_regex(pick)} | sizes, schema(random_schema(pick)) | sizes]
        small_s, _, health_s, memory_mb = beside(server, partial(send, batch))
        found = [small_s / plain_s, health_s, memory_mb]
        if found[0] > max(2, worst[0]) or found[1] > max(0.25, worst[1]):
            print(found, json.dumps(batch)[:3000])
        worst = list(map(max, worst, found))
    print(f"Answers: {counts}. At worst the small request took {worst[0]:.2f} times as long,")
    print(f"/health took {1000 * worst[1]:.0f} ms, and the memory was {worst[2]:.0f} MB.")


@click.command(help=__doc__)
@click.option("--runs", default=3, show_default=True)
@click.option("--fuzz", "fuzz_s", default=0, metavar="SECONDS")
@click.option("--seed", default=0)
def main(runs: int, fuzz_s: int, seed: int) -> None:
    with limited(LIMIT_BYTES, model=stock_bundle()) as (server, how):
        print(f"The limit is held by {how}.")
        if fuzz_s:
            return fuzz(server, fuzz_s, seed)
        table = list(rows(server, without_template(), runs))
    with tempfile.TemporaryDirectory() as folder:
        entries = [
            f"*{word}*" if at % 10 == 0 else word for at, word in enumerate(words(26_000, 0))
        ]
        (template := Path(folder, "bans.toml")).write_text(f"banned = {json.dumps(entries)}")
        with limited(LIMIT_BYTES, model=stock_bundle(), template=template) as (server, _):
            table += rows(server, under_many_bans(), runs)
    header = ["Request", "Answers", "Small request's time, over plain", "/health, ms", "Memory, MB"]
    return print(markdown_table(header, table))


if __name__ == "__main__":
    main()
