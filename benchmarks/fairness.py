"""An eight-token request and `/health` beside each kind of greedy client, in 512 MiB."""

import contextlib
import json
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import click

from benchmarks.bundles import stock_bundle
from benchmarks.footprint import anonymous_mb, limited, sampling
from benchmarks.harness import Spread, markdown_table
from benchmarks.launcher import Server
from gpt2run.cloud.plan.sizes import SIZES
from gpt2run.models.memory import resident_bytes

LIMIT_BYTES, WEIGHTS_MB = 512 * 2**20, resident_bytes(SIZES["124M"], "int8") / 1e6
HOLD_S = 3  # for which a client that only takes up room stays
Greedy = Callable[[Server], object]


def post(path: str, body: bytes, missing: int = 0) -> bytes:
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body) + missing}\r\n\r\n"
    return head.encode() + body


def hold(data: bytes, count: int, server: Server) -> None:
    """That many clients send as much of it as is taken, read nothing, and leave."""
    with contextlib.ExitStack() as stack:
        unsent: dict[socket.socket, memoryview] = {}
        for _ in range(count):
            client = stack.enter_context(server.send(b""))
            client.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)
            client.setblocking(False)
            unsent[client] = memoryview(data)
        leave_at = time.monotonic() + HOLD_S
        while time.monotonic() < leave_at:
            for client, rest in list(unsent.items()):
                try:
                    if not (rest := rest[client.send(rest) :]):
                        raise OSError
                    unsent[client] = rest
                except BlockingIOError:
                    pass
                except OSError:
                    del unsent[client]
            time.sleep(0.02)


def ask(path: str, fields: dict[str, object], server: Server) -> None:
    server.json(path, fields)


def tight_deadline(server: Server) -> None:
    fields = {"length": 600, "temperature": 1}
    message = json.loads(server.request("/", fields | {"deadline_ms": 1})[1])["error"]["message"]
    estimate_ms = int(message.partition("about ")[2].split()[0])
    server.json("/", fields | {"deadline_ms": 1.05 * estimate_ms})


def kinds(run: int) -> dict[str, Greedy]:
    def encoded(**fields: object) -> bytes:
        return json.dumps(fields).encode()

    prompts = [[1000 * run + 100 + (n + i * i) % 900 for i in range(1000)] for n in range(4)]
    chunked = b"POST / HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n"
    scored = {"prompt": prompts[0][:128], "echo": True, "logprobs": 20, "max_tokens": 0}
    return {
        "A tight deadline": tight_deadline,
        "80 samples": partial(ask, "/", {"nsamples": 80, "length": 30}),
        "16 samples of 100 tokens": partial(ask, "/", {"nsamples": 16, "length": 100}),
        "Four prompts of 1,000 tokens": partial(ask, "/v1/completions", {"prompt": prompts}),
        "Scoring prompts": partial(ask, "/v1/completions", scored | {"n": 12}),
        "Unread texts of 65,536 ids": partial(
            hold, post("/detokenize", encoded(tokens=[35496] * 65536)), 20
        ),
        "Bodies in one-byte chunks": partial(hold, chunked + b"1\r\n \r\n" * 10**6, 4),
        "1,500 stalled bodies": partial(hold, post("/", b"{", missing=99), 1500),
        "48 bodies of nested lists": partial(
            hold, post("/", b'{"length":1,"a":[%s0]}' % (b"[{}]," * 87_000 + b" " * 600_000)), 48
        ),
        "900 uploads a byte short": partial(hold, post("/", b" " * (2**20 - 1), missing=1), 900),
        "Unread replies of 8 MB": partial(
            hold, post("/", encoded(prefix="a" * 100_000, nsamples=80, length=0)), 40
        ),
    }


class Beside(NamedTuple):
    small_s: float
    greedy_s: float
    health_s: float  # This is the slowest.
    memory_mb: float


def beside(server: Server, greedy: Greedy) -> Beside:
    done, slowest_s = threading.Event(), 0.0

    def timed(work: Callable[[], object]) -> float:
        started_at = time.monotonic()
        work()
        return time.monotonic() - started_at

    def probe() -> None:
        nonlocal slowest_s
        while not done.wait(0.05):
            slowest_s = max(slowest_s, timed(partial(server.json, "/health")))

    with ThreadPoolExecutor(2) as pool, sampling(partial(anonymous_mb, server), 0.25) as memory:
        probing, running = pool.submit(probe), pool.submit(timed, partial(greedy, server))
        try:
            time.sleep(0.3)
            small_s = timed(partial(server.json, "/", {"prefix": "The tide", "length": 8}))
            greedy_s = running.result()
        finally:
            done.set()
        probing.result()
    while server.occupancy() != (0, 0):
        time.sleep(0.05)
    return Beside(small_s, greedy_s, slowest_s, max(memory) + WEIGHTS_MB)


@click.command(help=__doc__)
@click.option("--runs", default=3, show_default=True)
@click.option("--revision", default="", help="Measure this commit instead.")
def main(runs: int, revision: str) -> None:
    results: dict[str, list[Beside]] = {}
    with limited(LIMIT_BYTES, revision=revision, model=stock_bundle(revision)) as (server, how):
        for run in range(runs):
            for name, greedy in kinds(run).items():
                results.setdefault(name, []).append(beside(server, greedy))
    rows = []
    for name, each in results.items():
        _, _, health_s, memory_mb = zip(*each, strict=True)
        shares = [run.small_s / run.greedy_s for run in each]
        slowest, most = f"{1000 * max(health_s):.0f}", f"{max(memory_mb):.0f}"
        rows.append([name, f"{Spread.of(shares):.2f}", slowest, most])
    header = ["Greedy client", "Small request's share", "Slowest /health, ms", "Memory, MB"]
    print(f"The limit is held by {how}.\n{markdown_table(header, rows)}")


if __name__ == "__main__":
    main()
