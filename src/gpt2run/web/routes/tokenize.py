"""`/tokenize` and `/detokenize`."""

import codecs
from collections.abc import Iterator

from flask import Response, jsonify
from pydantic import Field
from typing_extensions import TypedDict

from gpt2run.client.fields import ModelFields, Prompt, TokenIds, require_known_ids
from gpt2run.client.served_models import ServedModels
from gpt2run.text.tokenizer import Tokenizer
from gpt2run.web.http import request_log
from gpt2run.web.http.body import client_socket, read_fields
from gpt2run.web.http.budget import give_way
from gpt2run.web.http.reply import compact

SLICE = 256


class TokenizeRequest(ModelFields):
    prompt: Prompt = Field("", description="The text. No template is applied.")


class DetokenizeRequest(ModelFields):
    tokens: TokenIds


class Tokens(TypedDict):
    tokens: list[int]
    count: int
    max_model_len: int


class Text(TypedDict):
    prompt: str


def tokenize(models: ServedModels) -> Response:
    with read_fields() as fields:
        asked = TokenizeRequest.parse(fields)
    model = models.get(asked.model, client_socket())
    tokens = model.tokenizer.encode(asked.prompt)
    request_log.current().account.take(8 * len(tokens))
    return jsonify(Tokens(tokens=tokens, count=len(tokens), max_model_len=model.card.n_ctx))


def detokenize(models: ServedModels) -> Response:
    with read_fields() as fields:
        asked = DetokenizeRequest.parse(fields)
    model = models.get(asked.model, client_socket())
    require_known_ids("tokens", asked.tokens, model.card.n_vocab)
    if len(asked.tokens) <= SLICE:
        return jsonify(Text(prompt=model.tokenizer.decode(asked.tokens)))
    request_log.current().account.take(40 * len(asked.tokens) + 2**17)
    return Response(_in_slices(model.tokenizer, asked.tokens), mimetype="application/json")


def _in_slices(tokenizer: Tokenizer, token_ids: list[int]) -> Iterator[str]:
    """A token can be 128 bytes long, so the whole text can be megabytes."""
    slices = (token_ids[at : at + SLICE] for at in range(0, len(token_ids), SLICE))
    data = (b"".join(map(tokenizer.token_bytes, each)) for each in slices)
    yield '{"prompt":"'
    for text in codecs.iterdecode(data, "utf-8", "replace"):
        yield compact(text)[1:-1]
        give_way()
    yield '"}\n'
