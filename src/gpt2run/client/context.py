"""Fits a prompt into the context. Only the caller's own text is ever left out."""

from typing import NamedTuple

from gpt2run.client.errors import ApiError
from gpt2run.client.served_models import ServedModel
from gpt2run.engine.types import shift_size
from gpt2run.text.template import Filled
from gpt2run.text.tokenizer import Tokenizer


class Context(NamedTuple):
    token_ids: list[int]
    pinned: int  # its first tokens: a start marker, and the memory or a template's text
    kept_end: int = 0  # its last tokens, which are a template's too

    @classmethod
    def of(cls, filled: Filled, tokenizer: Tokenizer) -> "Context":
        """The whole prompt is encoded at once, as it was in training."""
        token_ids = tokenizer.encode(filled.prompt)
        head = [*tokenizer.leading_ids, *tokenizer.encode(filled.head, False)]
        tail = len(tokenizer.encode(filled.tail, False)) + len(tokenizer.trailing_ids)
        return cls(token_ids, min(len(head), len(token_ids)), tail)

    def with_memory(self, memory: str, model: ServedModel) -> "Context":
        """Under a template it has no effect, since it would get round the template's rules."""
        if not memory or model.template:
            return self
        tokenizer, n_ctx = model.tokenizer, model.card.n_ctx
        added = tokenizer.encode(memory if memory[-1].isspace() else memory + "\n", False)
        if len(added) > n_ctx // 2:
            message = f"memory: may have at most {n_ctx // 2} tokens; got {len(added)}"
            raise ApiError(message, "memory", "context_length_exceeded")
        ids, at = self.token_ids, self.pinned
        return Context([*ids[:at], *added, *ids[at:]], at + len(added), self.kept_end)

    @property
    def droppable(self) -> int:
        return max(0, len(self.token_ids) - self.pinned - self.kept_end)

    def without(self, count: int) -> list[int]:
        return self.token_ids[: self.pinned] + self.token_ids[self.pinned + count :]

    def shifted(self, n_ctx: int) -> int:
        """The tokens to drop so that it fits.

        They go in the engine's own strides, so a story's next turn starts where its last one was.
        """
        if self.pinned > n_ctx - 2:
            raise self.too_long(n_ctx)
        stride = shift_size(n_ctx, self.pinned)
        dropped = min(-(-max(0, len(self.token_ids) - n_ctx) // stride) * stride, self.droppable)
        if len(self.token_ids) - dropped > n_ctx:
            raise self.too_long(n_ctx)
        return dropped

    def too_long(self, n_ctx: int) -> ApiError:
        size = len(self.token_ids) - self.droppable
        message = f"the template and its fields take {size} tokens, and the context is {n_ctx}"
        return ApiError(message, code="context_length_exceeded")
