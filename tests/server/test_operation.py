"""Metrics and leaks, against a server with several workers."""

import gc
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.events import metric
from tests.support.server import Server, wait_until


@pytest.fixture(scope="module")
def server(slow_model):
    with Server(model=slow_model, workers=3, max_batch=4, max_queue=2, deadline_ms=0) as running:
        yield running


def test_every_request_has_one_outcome_and_leaves_nothing_behind(server):
    def mixed(number):
        kind = random.Random(number).choice(["whole", "stream", "bad", "leaves"])
        if kind == "leaves":
            with server.begin("length=60000&stream=1") as client:
                return "client_left" if b" 200 " in client.recv(20) else "overloaded"
        fields = {"length": "x" if kind == "bad" else 20, "stream": kind == "stream"}
        reply = server.post("/generate", json=fields)
        return "ok" if reply.ok else reply.json()["error"]["code"]

    def open_files():
        return sum(process.num_fds() for process in server.processes())

    wait_until(lambda: len(server.workers) == 3 and server.get("/health"))
    with ThreadPoolExecutor(10) as pool:
        seen = Counter(pool.map(mixed, range(100)))
        gc.collect()
        before = open_files()
        seen += Counter(pool.map(mixed, range(100, 500)))
    assert set(seen) == {"ok", "invalid_request", "client_left", "overloaded"}
    wait_until(lambda: metric(server, "requests_total", route="/generate") >= 500)
    assert {o: metric(server, "requests_total", route="/generate", outcome=o) for o in seen} == seen
    assert metric(server, "deadlines_total", result="met") == seen["ok"]
    assert metric(server, "first_token_seconds_count") >= seen["ok"]
    assert metric(server, "tokens_total", kind="generated") >= 20 * seen["ok"]
    wait_until(lambda: server.occupancy() == (0, 0) and open_files() <= before)


@pytest.mark.alone
def test_a_missed_deadline_returns_the_text_so_far(server):
    with server.get("/?length=1000&deadline_ms=4000&stream=1", stream=True) as reply:
        events = (
            json.loads(line[6:]) for line in reply.iter_lines() if line.startswith(b"data: {")
        )
        next(event for event in events if event["text"])  # Without any, it would be an error.
        server.runner.suspend()
        time.sleep(4.1)
        server.runner.resume()
        *_, summary = events
    assert summary["finish_reason"] == "deadline"
    assert summary["usage"]["completion_tokens"] < 1000
    wait_until(lambda: metric(server, "deadlines_total", result="missed") == 1)
