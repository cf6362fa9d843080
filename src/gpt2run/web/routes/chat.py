"""`/v1/chat/completions`: replies in OpenAI's form."""

import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NotRequired

from typing_extensions import TypedDict

from gpt2run.client.generation import Generation, Listed, Piece, Usage
from gpt2run.client.served_models import ServedModel
from gpt2run.web.routes.chat_request import ChatRequest, chat_order
from gpt2run.web.routes.dialect import Json


class TopLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]


class AssistantMessage(TypedDict):
    role: str
    content: str


class _Outcome(TypedDict):
    index: int
    logprobs: ChatLogprobs | None
    finish_reason: str | None  # null only in a stream
    fields: NotRequired[dict[str, str]]


class ChatChoice(_Outcome):
    message: AssistantMessage


class ChatCompletion(TypedDict):
    id: str
    object: str
    created: int
    model: str
    choices: Listed[ChatChoice]
    usage: Usage


class ChatExchange:
    def __init__(self, asked: ChatRequest, fields: Mapping[str, Any], model: ServedModel) -> None:
        self.order, self._trims = chat_order(asked, fields, model)
        self._asked, self._model = asked, model
        self._begun: set[int] = set()
        self._id, self._created = f"chatcmpl-{uuid.uuid4().hex}", int(time.time())

    def reply(self, generation: Generation) -> ChatCompletion:
        return {
            "id": self._id,
            "object": "chat.completion",
            "created": self._created,
            "model": self._model.card.name,
            "choices": map(self._choice, generation.whole()),
            "usage": generation.usage(),
        }

    def events(self, generation: Generation) -> Iterator[Iterable[Json]]:
        options = self._asked.stream_options

        def chunk(choices: list[Json]) -> Json:
            usage = generation.usage() if options.continuous_usage_stats or not choices else None
            return {
                "id": self._id,
                "object": "chat.completion.chunk",
                "created": self._created,
                "model": self._model.card.name,
                "choices": choices,
                **({"usage": usage} if usage or options.include_usage else {}),
            }

        opening = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        yield (chunk([{"index": index, **opening}]) for index in range(self._asked.n))
        for pieces in generation:
            yield (
                chunk([{**self._outcome(piece), "delta": {"content": self._text(piece)}}])
                for piece in pieces
            )
        if options.include_usage:
            yield [chunk([])]

    def _choice(self, whole: Piece) -> ChatChoice:
        message: AssistantMessage = {"role": "assistant", "content": self._text(whole)}
        return {**self._outcome(whole), "message": message}

    def _text(self, piece: Piece) -> str:
        text = piece.text.lstrip() if self._trims and piece.index not in self._begun else piece.text
        if text:
            self._begun.add(piece.index)
        return text

    def _outcome(self, piece: Piece) -> _Outcome:
        outcome: _Outcome = {
            "index": piece.index,
            "logprobs": self._logprobs(piece) if self._asked.logprobs else None,
            "finish_reason": piece.finish,
        }
        if piece.fields is not None:
            outcome["fields"] = piece.fields
        return outcome

    def _logprobs(self, piece: Piece) -> ChatLogprobs:
        return {
            "content": [
                {
                    **self._scored(token_id, score.logprob),
                    "top_logprobs": [self._scored(*other) for other in score.top],
                }
                for token_id, score in zip(piece.token_ids, piece.scores, strict=True)
            ]
        }

    def _scored(self, token_id: int, logprob: float) -> TopLogprob:
        data = self._model.tokenizer.token_bytes(token_id)
        token = data.decode(errors="backslashreplace")
        return {"token": token, "logprob": logprob, "bytes": list(data)}
