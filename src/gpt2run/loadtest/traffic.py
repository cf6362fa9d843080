"""Sends requests, in a closed or an open loop. Every run is bounded in count and in time."""

import gc
import http.client
import itertools
import json
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from gpt2run.console.wording import excerpt
from gpt2run.errors import UserError
from gpt2run.loadtest.prompts import natural_prompts
from gpt2run.loadtest.results import Sample, Workload

MOST_IN_FLIGHT = 1024
LONGEST_PAUSE_S = 1.0  # of a refused client in a closed loop

Json = dict[str, Any]
Request = Callable[[float], Sample]  # takes the time at which it was due


@dataclass(frozen=True)
class Target:
    """A connection for each request, which costs the server least to balance. No redirects."""

    url: str
    api_key: str = ""
    timeout_s: float = 300

    def __post_init__(self) -> None:
        try:
            parts = urlsplit(self.url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise UserError(
                f"expected a URL such as http://localhost:8080; got {excerpt(self.url)}"
            )

    def open(self, path: str, fields: Json | None = None) -> http.client.HTTPResponse:
        parts = urlsplit(self.url)
        kind = (
            http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        )
        connection = kind(parts.hostname or "", parts.port, timeout=self.timeout_s)
        headers = {"Content-Type": "application/json", "Connection": "close"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        base = parts.path.rstrip("/").removesuffix("/generate").removesuffix("/v1")
        body = None if fields is None else json.dumps(fields).encode()
        connection.request("GET" if body is None else "POST", base + path, body, headers)
        return connection.getresponse()

    def ask(self, path: str, fields: Json | None = None) -> Json:
        try:
            with self.open(path, fields) as reply:
                body = reply.read()
            if reply.status != 200:
                raise UserError(f"{self.url} answered {path} with {reply.status}: {_message(body)}")
            return dict(json.loads(body))
        except (OSError, http.client.HTTPException, ValueError, TypeError) as error:
            raise UserError(f"no gpt2run server answers at {self.url}: {error}") from None

    def generate(self, fields: Json, due_at: float) -> Sample:
        first_token_s, last = None, b""
        try:
            with self.open("/generate", fields) as reply:
                if reply.status != 200 or not fields.get("stream"):
                    last = reply.read()
                for line in reply:
                    if line.startswith(b"data: {"):
                        first_token_s = first_token_s or time.monotonic() - due_at
                        last = line[6:]
            seconds = time.monotonic() - due_at
            if reply.status == 429:
                return Sample("refused", seconds)
            summary = json.loads(last) if reply.status == 200 else {}
            if "usage" not in summary:
                return Sample("failed", seconds, problem=f"{reply.status}: {_message(last)}")
        except (OSError, http.client.HTTPException, ValueError) as error:
            return Sample("failed", time.monotonic() - due_at, problem=str(error))
        whole = summary["finish_reason"] in ("length", "stop")
        tokens = summary["usage"]["completion_tokens"]
        return Sample("whole" if whole else "cut", seconds, tokens, first_token_s)


def request_fields(target: Target, workload: Workload) -> Callable[[], Json]:
    """Each call gives new fields, with a prefix that is the right length for the server's model."""
    model = {"model": workload.model}

    def count_tokens(text: str) -> int:
        return len(target.ask("/tokenize", model | {"prompt": text})["tokens"])

    # A seed of its own, or a second run would find the first one's prompts in the server's cache.
    prompts = natural_prompts(count_tokens, workload.prompt_tokens, random.getrandbits(32))
    lock = threading.Lock()
    listed = target.ask("/v1/models")["data"]
    listing = next((each for each in listed if each["id"] == workload.model), listed[0])
    template = listing.get("template") or {"takes_prefix": True, "fields": []}
    values = _template_values(template["fields"], workload.fields)

    def fields() -> Json:
        with lock:
            prefix = next(prompts)
        asked: Json = {"prefix": prefix} if template["takes_prefix"] else {}
        asked |= {name: random.choice(each) for name, each in values.items()}
        if template.get("sampling") is None or "top_k" in template["sampling"]:
            asked["top_k"] = workload.top_k
        return (
            model
            | asked
            | {
                "length": workload.new_tokens,
                "include_prefix": False,
                "stream": workload.stream,
                "deadline_ms": workload.deadline_ms,
            }
        )

    return fields


def _template_values(rules: list[Json], given: dict[str, str]) -> dict[str, list[str]]:
    """What to draw each field from: the given value, the allowed ones, or else a stand-in."""
    names = [rule["name"] for rule in rules]
    if unknown := given.keys() - {*names, "prefix"}:
        known = f"its template has {', '.join(names)}" if names else "it has none"
        raise UserError(f"the model has no field {excerpt(min(unknown))}; {known}")
    values = {
        rule["name"]: rule["allowed"] or [rule["default"] or "Example"[: rule["max_length"]]]
        for rule in rules
        if rule["allowed"] or (rule["required"] and rule["name"] != "prefix")
    }
    return values | {name: [value] for name, value in given.items()}


def closed_loop(request: Request, clients: int, seconds: float, most: int) -> list[Sample]:
    """Each client sends its next request when its last is answered."""
    stop_at, numbers = time.monotonic() + seconds, itertools.count()
    samples: list[Sample] = []

    def client() -> None:
        while (now := time.monotonic()) < stop_at and next(numbers) < most:
            samples.append(sample := request(now))
            if sample.outcome in ("refused", "failed"):
                time.sleep(max(0, min(LONGEST_PAUSE_S, stop_at - time.monotonic())))

    with ThreadPoolExecutor(clients) as pool:
        try:
            for running in [pool.submit(client) for _ in range(clients)]:
                running.result()
        finally:
            stop_at = 0
    return samples


def open_loop(arrivals: Iterable[tuple[float, Request]]) -> list[Sample]:
    """Each request goes at its offset, whatever has become of the others."""
    gc.freeze()  # a full collection here would be counted as the server's latency
    started_at, running, pool = time.monotonic(), [], ThreadPoolExecutor(MOST_IN_FLIGHT)
    try:
        for offset_s, request in arrivals:
            time.sleep(max(0, started_at + offset_s - time.monotonic()))
            running.append(pool.submit(request, started_at + offset_s))
        return [each.result() for each in running]
    finally:
        pool.shutdown(cancel_futures=True)


def poisson(rate: float, seconds: float, seed: int = 0) -> Iterator[float]:
    generator, offset_s = random.Random(seed), 0.0
    while (offset_s := offset_s + generator.expovariate(rate)) < seconds:
        yield offset_s


def scattered(count: int, seconds: float) -> list[float]:
    """Poisson arrivals, given that there are exactly `count` of them. They are always the same."""
    generator = random.Random(0)
    return sorted(generator.uniform(0, seconds) for _ in range(count))


def _message(body: bytes) -> str:
    try:
        return excerpt(json.loads(body)["error"]["message"], 300)
    except (ValueError, KeyError, TypeError):
        return excerpt(body, 100)
