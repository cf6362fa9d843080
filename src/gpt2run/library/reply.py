"""`/generate`'s reply, as attributes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True, kw_only=True)
class Reply:
    """The lists have an entry for each sample, and the other attributes are of the first."""

    text: str
    finish_reason: str
    fields: dict[str, str] | None  # the pattern's groups, if the whole text matched
    seed: int
    usage: dict[str, int]
    texts: list[str]
    finish_reasons: list[str]
    all_fields: list[dict[str, str] | None]
    prefix_tokens_dropped: int

    def __str__(self) -> str:
        return self.text

    @classmethod
    def _of(cls, reply: Mapping[str, Any]) -> Self:
        texts = list(reply.get("texts", [reply["text"]]))
        return cls(
            text=reply["text"],
            finish_reason=reply["finish_reason"],
            fields=reply.get("fields"),
            seed=reply["seed"],
            usage=reply["usage"],
            texts=texts,
            finish_reasons=list(reply.get("finish_reasons", [reply["finish_reason"]])),
            all_fields=list(reply.get("all_fields", [reply.get("fields")] * len(texts))),
            prefix_tokens_dropped=reply.get("prefix_tokens_dropped", 0),
        )
