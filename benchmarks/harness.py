"""What every benchmark needs: a light client, and figures with their spread."""

import json
import statistics
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection
from typing import Any


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytes
    seconds: float

    def json(self) -> Any:
        return json.loads(self.body)


@dataclass(frozen=True)
class Load:
    seconds: float  # from the first request to the last reply
    replies: list[Reply]  # in the order of the requests

    def usages(self) -> list[dict[str, int]]:
        """Raises unless every request succeeded."""
        for reply in self.replies:
            if reply.status != 200:
                raise RuntimeError(f"the server answered {reply.status}: {reply.body[:300]!r}")
        return [reply.json()["usage"] for reply in self.replies]

    def tokens_per_s(self) -> float:
        return sum(usage["completion_tokens"] for usage in self.usages()) / self.seconds


def closed_loop(
    port: int,
    requests: Sequence[Mapping[str, object]],
    clients: int,
    path: str = "/generate",
    timeout_s: float = 600,
) -> Load:
    """Posts each request once. A client sends its next as soon as it has the last one's reply."""

    def client(bodies: list[bytes]) -> list[tuple[float, Reply]]:
        timed = []
        with closing(HTTPConnection("127.0.0.1", port, timeout=timeout_s)) as connection:
            for body in bodies:
                start = time.perf_counter()
                connection.request("POST", path, body, {"Content-Type": "application/json"})
                response = connection.getresponse()
                content = response.read()
                timed.append((start, Reply(response.status, content, time.perf_counter() - start)))
        return timed

    bodies = [json.dumps(request).encode() for request in requests]
    with ThreadPoolExecutor(clients) as pool:
        shares = list(pool.map(client, [bodies[first::clients] for first in range(clients)]))
    timed = [shares[index % clients][index // clients] for index in range(len(bodies))]
    seconds = max(start + reply.seconds for start, reply in timed) - min(t for t, _ in timed)
    return Load(seconds, [reply for _, reply in timed])


@dataclass(frozen=True)
class Spread:
    """`f"{spread:.2f}"` gives the median and the range, as `1.92 (1.85 to 2.01)`."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float]) -> "Spread":
        ordered = sorted(values)
        return cls(statistics.median(ordered), ordered[0], ordered[-1])

    def __format__(self, spec: str) -> str:
        return f"{self.median:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def ratio(above: Iterable[float], below: Iterable[float]) -> Spread:
    """Taken round by round, so that the machine's drift between rounds cancels."""
    return Spread.of(a / b for a, b in zip(above, below, strict=True))


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Padded, so that it reads in a terminal too."""
    lines = [header, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
