"""What a bench run measured. The JSON is a stored format: see docs/reference/load-testing.md."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from gpt2run.errors import UserError

FORMAT_VERSION = 1
Amount = Annotated[float, Meta(ge=0)]


class Sample(NamedTuple):
    """One request. Times are from when it was due to be sent."""

    outcome: Literal["whole", "cut", "refused", "failed"]
    seconds: float
    tokens: int = 0
    first_token_s: float | None = None
    problem: str = ""


class Percentiles(Struct, frozen=True):
    p50: Amount
    p95: Amount
    p99: Amount

    @classmethod
    def of(cls, values: Sequence[float]) -> "Percentiles | None":
        """By nearest rank."""
        ordered = sorted(values)
        ranks = (math.ceil(share * len(ordered)) - 1 for share in (0.5, 0.95, 0.99))
        return cls(*(ordered[rank] for rank in ranks)) if ordered else None


class Point(Struct, frozen=True, kw_only=True):
    """One level of load: `concurrency` clients in a closed loop, or arrivals at `rate` a second."""

    concurrency: Annotated[int, Meta(ge=1)] | None = None
    rate: Amount | None = None
    seconds: Amount
    sent: int
    good: int  # whole, and within the deadline if there is one
    late: int  # whole but after the deadline, or cut short
    refused: int
    failed: int
    tokens_per_s: Amount
    goodput_per_s: Amount  # the tokens of good requests
    latency_s: Percentiles | None
    first_token_s: Percentiles | None = None
    refusal_s: Percentiles | None = None


class Workload(Struct, frozen=True, kw_only=True):
    prompt_tokens: Annotated[int, Meta(ge=1)]
    new_tokens: Annotated[int, Meta(ge=1)]
    top_k: int = 40
    stream: bool = False
    deadline_ms: int | None = None
    model: str = ""
    fields: dict[str, str] = {}  # of its template


class Result(Struct, frozen=True, kw_only=True):
    version: Literal[1] = 1
    date: str
    server: dict[str, str | int]  # from /ready
    workload: Workload
    points: Annotated[list[Point], Meta(min_length=1)]


def summarise(samples: Sequence[Sample], seconds: float, deadline_s: float | None) -> Point:
    answered = [s for s in samples if s.outcome in ("whole", "cut")]
    good = [s for s in answered if s.outcome == "whole" and s.seconds <= (deadline_s or math.inf)]
    refused = [s.seconds for s in samples if s.outcome == "refused"]
    return Point(
        seconds=seconds,
        sent=len(samples),
        good=len(good),
        late=len(answered) - len(good),
        refused=len(refused),
        failed=len(samples) - len(answered) - len(refused),
        tokens_per_s=sum(s.tokens for s in answered) / seconds,
        goodput_per_s=sum(s.tokens for s in good) / seconds,
        latency_s=Percentiles.of([s.seconds for s in answered]),
        first_token_s=Percentiles.of([s.first_token_s for s in answered if s.first_token_s]),
        refusal_s=Percentiles.of(refused),
    )


def write_result(result: Result, path: Path) -> None:
    try:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(result)) + b"\n")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None


def read_result(path: Path) -> Result:
    try:
        fields = json.loads(path.read_bytes())
        version = fields.get("version") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UserError(f"{path} has format version {version}; upgrade gpt2run to read it")
        return msgspec.convert(fields, Result)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise UserError(f"{path}: expected a result of `gpt2run bench`, but: {error}") from None
