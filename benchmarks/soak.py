"""10,000 mixed requests: memory, open files and slots stay flat, and each has one outcome."""

import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from benchmarks.bundles import stock_bundle
from benchmarks.footprint import pss_mb
from benchmarks.harness import closed_loop, markdown_table
from benchmarks.launcher import Server, wait_until

STAGES, EACH, CLIENTS = 5, 2000, 20


def request(server: Server, number: int) -> str:
    """The outcome that the server should count."""
    pick = random.Random(number)
    kind = pick.choice(["whole", "whole", "stream", "scores", "bad", "cut off", "leaves"])
    if kind == "leaves":
        with server.send(b"GET /?length=1000&stream=1 HTTP/1.1\r\nHost: x\r\n\r\n") as client:
            return "client_left" if b" 200 " in client.recv(20) else "overloaded"
    if kind == "cut off":
        server.send(b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 50\r\n\r\n{").close()
        return "invalid_request"
    text, length = f"{number} é😀 "[: pick.randint(0, 9)], pick.randint(0, 10)
    fields = {
        "prefix": text,
        "prompt": text,
        "length": length,
        "max_tokens": length,
        "temperature": -1 if kind == "bad" else pick.random(),
        "top_p": pick.choice([0, pick.random()]),
        "repetition_penalty": pick.choice([1, 1.2]),
        "truncate": pick.choice(["", "."]),
        "stream": kind == "stream",
        "logprobs": 2,
    }
    status, body = server.request("/v1/completions" if kind == "scores" else "/", fields)
    if status == 429:  # or refusals, being quick, would be most of the run
        time.sleep(0.5)
    return "ok" if status == 200 else json.loads(body)["error"]["code"]


def main() -> None:
    with (
        Server(model=stock_bundle(), workers=2, max_queue=2) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        warm_up = closed_loop(server.port, [{"length": 64}] * 16, 16).usages()
        seen, rows = Counter(ok=len(warm_up)), []
        for first in range(0, STAGES * EACH, EACH):
            seen += Counter(pool.map(lambda n: request(server, n), range(first, first + EACH)))
            wait_until(lambda: server.occupancy() == (0, 0))
            time.sleep(2.5)  # idle connections close
            files = sum(process.num_fds() for process in server.processes())
            free = server.metric("slots") - server.metric("sequences_running")
            rows.append([f"{first + EACH}", f"{pss_mb(server):.0f}", f"{files}", f"{free:.0f}"])
        print(markdown_table(["Requests", "Memory, MB", "Open files", "Free slots"], rows))
        counted = {name: int(server.metric("requests_total", outcome=name)) for name in seen}
        print(f"clients saw {dict(seen)}\nthe server counted {counted}")
        print(f"outcomes over requests: {server.metric('requests_total') / seen.total():.4f}")


if __name__ == "__main__":
    main()
