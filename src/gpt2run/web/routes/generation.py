"""The routes that generate: each picks a dialect, and all then go the same way."""

import pkgutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from flask import Response, g, request

from gpt2run.client.errors import ApiError
from gpt2run.client.fields import DeadlineFields
from gpt2run.client.generation import Generation, reply_bytes
from gpt2run.client.job import build_job
from gpt2run.client.links import Links
from gpt2run.client.live_items import LiveItems
from gpt2run.client.served_models import ServedModel, ServedModels
from gpt2run.client.sites import require_live
from gpt2run.console.wording import excerpt
from gpt2run.dialects.base import Dialect, Json
from gpt2run.web.http import request_log
from gpt2run.web.http.body import client_socket, read_fields
from gpt2run.web.http.budget import reserve
from gpt2run.web.http.errors import api_error
from gpt2run.web.http.known_refusals import KnownRefusals, kind_of
from gpt2run.web.http.reply import compact, in_slices, json_reply

# It gives a dialect's module and class, so that each is imported only at its first use.
Choose = Callable[[Json, ServedModel], str]


def generate_or_hugging_face(fields: Json, model: ServedModel) -> str:
    is_the_templates = model.template and "inputs" in model.template.fields
    if request.method != "POST" or "inputs" not in fields or "prefix" in fields or is_the_templates:
        return "dialects.generate:Generate"
    return (
        "dialects.hugging_face:TextGeneration"
        if request.path != "/"
        else hugging_face(fields, model)
    )


def hugging_face(fields: Json, model: ServedModel) -> str:
    """The hosted API was one address. So is TGI's `/`, but its clients expect other defaults."""
    is_for_tgi = "stream" in fields or "hf_hub/" in request.headers.get("User-Agent", "")
    return (
        "dialects.hugging_face:ListedTextGeneration"
        if is_for_tgi
        else "dialects.hugging_face:HostedApi"
    )


def refuse_responses() -> NoReturn:
    raise ApiError(
        "there is no Responses API. Send messages to /v1/chat/completions, or a prompt to "
        "/v1/completions."
    )


@dataclass(frozen=True)
class Generator:
    models: ServedModels
    refusals: KnownRefusals
    links: Links
    log_prompts: bool

    def serve(self, choose: Choose | str, **from_the_path: object) -> Response:
        if request.method == "HEAD":
            return Response(mimetype="application/json")
        record = request_log.current()
        with read_fields() as fields:
            g.kind = kind_of(fields)
            fields |= from_the_path
            first = DeadlineFields.parse(fields)
            model = self.models.get(first.model, client_socket(), first.deadline_s)
            name = choose if isinstance(choose, str) else choose(fields, model)
            g.dialect = pkgutil.resolve_name(f"gpt2run.{name}")
            require_live(model)
            dialect: Dialect = g.dialect(fields, model)
        job = build_job(dialect.request, model, g.client, record.arrived_at)
        record.details["model"] = model.card.name
        if self.log_prompts:
            record.details["prompt"] = excerpt(model.tokenizer.decode(job.prompts[0]), 200)
        reserve(reply_bytes(job))
        items = None
        if model.template:
            items = LiveItems(dialect.request, model, self.links, self.log_prompts)
        generation = Generation(job, model, client_socket(), items)

        def close() -> None:
            generation.close()
            self.refusals.forget(ended_early=generation.unfinished > 0)

        if job.stream:
            record.outcome = "client_left"  # This stands until the stream has been written whole.
            response = Response(_stream(dialect, generation, record), mimetype="text/event-stream")
            response.headers["X-Accel-Buffering"] = "no"
            response.call_on_close(close)
            return response
        try:
            reply = dialect.reply(generation)
        finally:
            close()
        _conclude(record, generation)
        return json_reply(reply)


def _stream(
    dialect: Dialect, generation: Generation, record: request_log.RequestRecord
) -> Iterator[str]:
    yield ""  # This sends the headers, so that a client in the queue knows that it is in.
    try:
        for events in dialect.events(generation):
            yield from in_slices(map(_event, events))
    except Exception as error:  # A stream that merely closed would be taken for a success.
        failure = api_error(error)
        record.outcome = failure.code
        yield _event(dialect.error(failure)[1])
    else:
        _conclude(record, generation)
        yield dialect.stream_end


def _event(value: Mapping[str, Any]) -> str:
    return f"data: {compact(value)}\n\n"


def _conclude(record: request_log.RequestRecord, generation: Generation) -> None:
    record.outcome = generation.cut_short or "ok"
    record.details |= generation.usage()
    del record.details["total_tokens"]
