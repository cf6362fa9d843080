"""What the routes of both dialects share: a request's way in, and its reply's way out."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

import msgspec
from flask import Response, g, jsonify, request

from gpt2run.client.fields import GenerationFields
from gpt2run.client.generation import Generation, Order
from gpt2run.client.served_models import ServedModel, ServedModels
from gpt2run.console.wording import excerpt
from gpt2run.settings import Settings
from gpt2run.web.http import request_log
from gpt2run.web.http.body import client_socket, read_fields
from gpt2run.web.http.errors import api_error

R = TypeVar("R", bound=GenerationFields)
Json = dict[str, Any]


class Exchange(Protocol):
    """A dialect's reading of a request: the order, and how to word its output."""

    @property
    def order(self) -> Order: ...

    def reply(self, generation: Generation) -> Mapping[str, Any]: ...

    def events(self, generation: Generation) -> Iterator[list[Json]]: ...


@dataclass(frozen=True)
class Api:
    settings: Settings
    models: ServedModels

    def serve(
        self, kind: type[R], exchange_for: Callable[[R, Mapping[str, Any], ServedModel], Exchange]
    ) -> Response:
        if request.method == "HEAD":
            return Response(mimetype="application/json")
        this, fields = request_log.current(), read_fields()
        asked = kind.parse(fields)
        deadline_s = asked.deadline_ms and asked.deadline_ms / 1000
        model = self.models.get(asked.model, client_socket(), deadline_s)
        exchange = exchange_for(asked, fields, model)
        job = exchange.order.job
        this.details["model"] = model.card.name
        if self.settings.log_prompts:
            this.details["prompt"] = excerpt(model.tokenizer.decode(job.prompts[0]), 200)
        job = msgspec.structs.replace(
            job,
            model=model.card.name,
            incremental=asked.stream,
            deadline_s=deadline_s and deadline_s - this.elapsed_s,
        )
        generation = Generation(replace(exchange.order, job=job), client_socket(), g.payer)
        if not asked.stream:
            reply = exchange.reply(generation)
            _conclude(this, generation)
            return jsonify(reply)
        this.outcome = "client_left"  # until the stream has been written to its end
        response = Response(_stream(exchange, generation, this), mimetype="text/event-stream")
        response.headers["X-Accel-Buffering"] = "no"
        response.call_on_close(generation.close)
        return response


def _stream(
    exchange: Exchange, generation: Generation, this: request_log.RequestRecord
) -> Iterator[str]:
    yield ""  # sends the headers, so that a client in the queue knows that it is in
    try:
        for events in exchange.events(generation):
            if events:
                yield "".join(map(_event, events))
    except Exception as error:  # a stream that merely closed would be taken for a success
        failure = api_error(error)
        this.outcome = failure.code
        yield _event(failure.body())
    else:
        _conclude(this, generation)
        yield "data: [DONE]\n\n"


def _event(value: Mapping[str, Any]) -> str:
    # ASCII, since some clients split lines at U+2028 and its kin.
    return f"data: {json.dumps(value, separators=(',', ':'))}\n\n"


def _conclude(this: request_log.RequestRecord, generation: Generation) -> None:
    this.outcome = generation.cut_short or "ok"
    this.details |= generation.usage()
    del this.details["total_tokens"]
