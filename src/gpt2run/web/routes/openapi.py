"""`/openapi.json`, generated from the types of the requests and the replies."""

import functools

from pydantic import BaseModel, TypeAdapter

from gpt2run import __version__
from gpt2run.client.errors import STATUSES, Error
from gpt2run.dialects.base import Json
from gpt2run.dialects.chat import ChatCompletion
from gpt2run.dialects.chat_request import ChatRequest
from gpt2run.dialects.completions import Completion, CompletionRequest
from gpt2run.dialects.generate import GenerateReply, GenerateRequest
from gpt2run.web.routes.tokenize import DetokenizeRequest, Text, TokenizeRequest, Tokens

_POSTS: dict[str, tuple[str, type[BaseModel], type]] = {
    "/": ("The same as /generate.", GenerateRequest, GenerateReply),
    "/generate": ("Continue a text.", GenerateRequest, GenerateReply),
    "/v1/completions": ("Continue texts, in OpenAI's API.", CompletionRequest, Completion),
    "/v1/chat/completions": (
        "Write a chat's next turn, in OpenAI's API.",
        ChatRequest,
        ChatCompletion,
    ),
    "/tokenize": ("Text to token ids.", TokenizeRequest, Tokens),
    "/detokenize": ("Token ids to text.", DetokenizeRequest, Text),
}
_HUGGING_FACE = (
    "A body with `inputs` and no `prefix` is in Hugging Face's dialect, and is answered in the "
    "forms of TGI and of the hosted Inference API. "
    "/generate_stream and /models/NAME take it too."
)
_GETS = {
    "/v1/models": ("The models, the default first.", "application/json"),
    "/items": ("A page of the items that the owner has chosen.", "application/json"),
    "/items/random": ("One of the items that the owner has chosen.", "application/json"),
    "/info": ("The default model and the limits, in TGI's form.", "application/json"),
    "/health": ("Whether the model's process answers.", "application/json"),
    "/ready": ("Whether requests are taken, and what is served.", "application/json"),
    "/metrics": ("Metrics for Prometheus.", "text/plain"),
}


@functools.cache
def document() -> Json:
    types: list[type] = [Error, *(kind for post in _POSTS.values() for kind in post[1:])]
    _, definitions = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in types],
        ref_template="#/components/schemas/{model}",
    )
    schemas = definitions["$defs"]
    paths: dict[str, Json] = {}
    for path, (summary, asked, reply) in _POSTS.items():
        content: Json = _json(reply) | (
            {"text/event-stream": {}} if "stream" in asked.model_fields else {}
        )
        paths[path] = {
            "post": _operation(summary, content) | {"requestBody": {"content": _json(asked)}}
        }
        if asked is GenerateRequest:
            for name, default in GenerateRequest.default_sampling.items():
                schemas[asked.__name__]["properties"][name]["default"] = default
            fields = schemas[asked.__name__]["properties"].items()
            parameters = [{"name": name, "in": "query", "schema": each} for name, each in fields]
            paths[path]["post"]["description"] = _HUGGING_FACE
            paths[path]["get"] = _operation(summary, content) | {"parameters": parameters}
    for path, (summary, media_type) in _GETS.items():
        paths[path] = {"get": _operation(summary, {media_type: {}})}
    return {
        "openapi": "3.1.0",
        "info": {"title": "gpt2run", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": schemas,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{}, {"key": []}],
    }


def _operation(summary: str, content: Json) -> Json:
    codes = ", ".join(f"{code} ({status})" for code, status in STATUSES.items())
    return {
        "summary": summary,
        "responses": {
            "200": {"description": "Done.", "content": content},
            "default": {"description": f"An error, with a code: {codes}.", "content": _json(Error)},
        },
    }


def _json(kind: type) -> Json:
    return {"application/json": {"schema": {"$ref": f"#/components/schemas/{kind.__name__}"}}}
