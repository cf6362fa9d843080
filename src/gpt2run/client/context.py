"""Turns a request's prompts into tokens that fit. Only the caller's own text is ever left out."""

import math
from typing import NamedTuple

from gpt2run.client.conversation import in_own_format, in_plain_format
from gpt2run.client.errors import ApiError
from gpt2run.client.fields import fill_template, require_few_characters, require_known_ids
from gpt2run.client.request import Conversation, Request
from gpt2run.client.served_models import ServedModel
from gpt2run.engine.types import USUAL_REPLY, shift_size
from gpt2run.host.turns import in_turns
from gpt2run.text.chat import Chat
from gpt2run.text.template import Filled, Template
from gpt2run.text.tokenizer import Tokenizer

OPENING_TOKENS = 64  # The rules look back at this many of a prompt's ids.


class Context(NamedTuple):
    token_ids: list[int]
    head: int = 0  # This many first tokens are a start marker, the memory or a template's text.
    tail: int = 0  # This many last tokens are a template's too.
    opening: str = ""  # This stands for the prompt in a reply.

    @classmethod
    def of(cls, filled: Filled, tokenizer: Tokenizer) -> "Context":
        """The whole prompt is encoded at once, as it was in training."""
        token_ids = tokenizer.encode(filled.prompt)
        head = len(tokenizer.leading_ids) + len(tokenizer.encode(filled.head, False))
        tail = len(tokenizer.encode(filled.tail, False)) + len(tokenizer.trailing_ids)
        return cls(token_ids, min(head, len(token_ids)), tail, filled.opening)

    @classmethod
    def of_chat(
        cls, asked: Conversation, request: Request, model: ServedModel, room: int
    ) -> "Context":
        chat, tokenizer = model.chat, model.tokenizer
        if not isinstance(chat, Chat):
            opening = asked.messages[-1][1] if asked.continues else ""
            return cls(*in_own_format(asked, chat, request, model, room), opening=opening)
        context = cls.of(in_plain_format(asked, chat, request, model, room), tokenizer)
        ids, start = context.token_ids, list(tokenizer.leading_ids)
        if start and ids[: 2 * len(start)] == 2 * start:  # The owner's format writes it too.
            return context._replace(
                token_ids=ids[len(start) :], head=max(len(start), context.head - len(start))
            )
        return context

    def with_memory(self, memory: list[int]) -> "Context":
        ids, at = self.token_ids, self.head
        return self._replace(token_ids=[*ids[:at], *memory, *ids[at:]], head=at + len(memory))

    @property
    def droppable(self) -> int:
        return max(0, len(self.token_ids) - self.head - self.tail)

    def without(self, count: int) -> list[int]:
        return self.token_ids[: self.head] + self.token_ids[self.head + count :]

    def fit(self, length: int, n_ctx: int) -> tuple[int, int]:
        """The new tokens to make, and the tokens to drop from the start of the caller's text."""
        room = n_ctx - 1 - len(self.token_ids)
        if room > 0:
            return min(length, room), 0
        if room + self.droppable < 1:
            raise self._too_long(n_ctx)
        length = min(length, n_ctx // 2 - 1, room + self.droppable)
        return length, length - room

    def shifted(self, n_ctx: int) -> int:
        """The tokens to drop so that it fits.

        They go in the engine's own strides, so a story's next turn starts where its last one was.
        """
        if self.head > n_ctx - 2:
            raise self._too_long(n_ctx)
        stride, excess = shift_size(n_ctx, self.head), max(0, len(self.token_ids) - n_ctx)
        dropped = min(math.ceil(excess / stride) * stride, self.droppable)
        if dropped < excess:
            raise self._too_long(n_ctx)
        return dropped

    def _too_long(self, n_ctx: int) -> ApiError:
        size = len(self.token_ids) - self.droppable
        message = f"the template and its fields take {size} tokens, and the context is {n_ctx}"
        return ApiError(message, code="context_length_exceeded")


def contexts_of(request: Request, model: ServedModel, length: int) -> list[Context]:
    """One for each prompt. A conversation leaves room for `length` new tokens if it can."""
    name, tokenizer, n_ctx = request.name("prompt"), model.tokenizer, model.card.n_ctx
    memory = _memory(request.common.memory, model)
    contexts: list[Context] = []
    texts = [prompt for prompt in request.prompts if isinstance(prompt, str)]
    require_few_characters(name, texts)
    filled = [
        fill_template(model.template or Template(), _end_of(text, request, model), request.values)
        for text in in_turns(texts, len)
    ]
    require_few_characters(name, (each.prompt for each in filled))
    for prompt in request.prompts:
        if isinstance(prompt, Conversation):
            # Many apps ask for thousands of tokens, which would leave no room for earlier turns.
            reply = min(length, n_ctx // 2)
            if request.length is None and not model.template:
                reply = min(reply, n_ctx // 4, 4 * USUAL_REPLY)
            contexts.append(Context.of_chat(prompt, request, model, n_ctx - len(memory) - reply))
        elif isinstance(prompt, list):
            if model.template:
                raise ApiError(f"{name}: this model has a template, so it takes only text", name)
            require_known_ids(name, prompt, model.card.n_vocab)
            opening = tokenizer.decode(prompt if request.echo else prompt[-OPENING_TOKENS:])
            contexts.append(Context(prompt, opening=opening))
            if request.echo and sum(len(each.opening) for each in contexts) > 2**20:
                raise ApiError(f"{name}: its echo may have at most {2**20} characters", name)
    contexts += (Context.of(each, tokenizer) for each in in_turns(filled, lambda f: len(f.prompt)))
    return [context.with_memory(memory) for context in contexts] if memory else contexts


def _end_of(text: str, request: Request, model: ServedModel) -> str:
    if (
        request.last_tokens
        and len(ids := model.tokenizer.encode(text, False)) > request.last_tokens
    ):
        return model.tokenizer.decode(ids[-request.last_tokens :]).lstrip("\ufffd")
    return text


def _memory(memory: str, model: ServedModel) -> list[int]:
    if not memory:
        return []
    require_few_characters("memory", [memory])
    ids = model.tokenizer.encode(memory if memory[-1].isspace() else memory + "\n", False)
    if len(ids) > (most := model.card.n_ctx // 2):
        message = f"memory: may have at most {most} tokens; got {len(ids)}"
        raise ApiError(message, "memory", "context_length_exceeded")
    return ids
