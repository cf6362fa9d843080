"""What OpenAI's completions and chat completions have in common."""

import time
import uuid
from collections.abc import Iterable, Iterator
from typing import Any, NotRequired

from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from gpt2run.client.fields import CommonFields, Count, Samples
from gpt2run.client.generation import Generation, Piece
from gpt2run.client.served_models import ServedModel
from gpt2run.dialects.base import Json


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class OpenAiFields(CommonFields):
    n: Samples = Field(1, description="Samples for each prompt.")
    user: str = Field("", description="Accepted and unused.")
    stream_options: StreamOptions = StreamOptions()
    min_tokens: Count = Field(0, description="The end token cannot come before this many.")
    ignore_eos: bool = Field(False, description="Run on through the end token.")

    def shared(self) -> dict[str, Any]:
        """The fields of a `Request` that both routes read alike."""
        names = {"samples": self.n, "min_tokens": self.min_tokens, "ignore_eos": self.ignore_eos}
        return {"common": self, "sampling": self.sampling(), **names}


class Head(TypedDict):
    id: str
    object: str
    created: int
    model: str


class BaseChoice(TypedDict):
    index: int
    finish_reason: str | None  # It is null only in a stream.
    finish_cause: NotRequired[str]
    fields: NotRequired[dict[str, str]]
    link: NotRequired[str]  # A chat's turn is no item, and has none.


def head(id_prefix: str, kind: str, model: ServedModel) -> Head:
    return {
        "id": f"{id_prefix}-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": model.card.name,
    }


def base_choice(piece: Piece) -> BaseChoice:
    choice: BaseChoice = {"index": piece.index, "finish_reason": piece.finish}
    if piece.finish in ("deadline", "shutdown"):  # Clients would take an unknown reason for "stop".
        choice["finish_reason"], choice["finish_cause"] = "length", piece.finish
    if piece.end.fields is not None:
        choice["fields"] = piece.end.fields
    if piece.link:
        choice["link"] = piece.link
    return choice


def chunks(
    head: Head, choices: Iterable[Iterable[object]], options: StreamOptions, generation: Generation
) -> Iterator[Iterable[Json]]:
    """An event for each choice. The one that `include_usage` adds at the end has none."""

    def chunk(*choices: object) -> Json:
        usage = generation.usage() if options.continuous_usage_stats or not choices else None
        tail = {"usage": usage} if usage or options.include_usage else {}
        return {**head, "choices": choices, **tail}

    for together in choices:
        yield map(chunk, together)
    if options.include_usage:
        yield [chunk()]
