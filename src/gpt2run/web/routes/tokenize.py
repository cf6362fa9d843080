"""`/tokenize` and `/detokenize`."""

from flask import Response, jsonify
from pydantic import Field
from typing_extensions import TypedDict

from gpt2run.client.fields import ModelFields, Prompt
from gpt2run.client.served_models import ServedModels
from gpt2run.web.http.body import client_socket, read_fields
from gpt2run.web.routes.openai_request import TokenIds, require_known_ids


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
    asked = TokenizeRequest.parse(read_fields())
    model = models.get(asked.model, client_socket())
    tokens = model.tokenizer.encode(asked.prompt)
    return jsonify(Tokens(tokens=tokens, count=len(tokens), max_model_len=model.card.n_ctx))


def detokenize(models: ServedModels) -> Response:
    asked = DetokenizeRequest.parse(read_fields())
    model = models.get(asked.model, client_socket())
    require_known_ids("tokens", asked.tokens, model.card.n_vocab)
    return jsonify(Text(prompt=model.tokenizer.decode(asked.tokens)))
