"""What a worker knows of each model: its limits, its tokenizer and its template."""

import functools
import itertools
import socket
import string
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gpt2run import wire
from gpt2run.client.channel import ask, connect
from gpt2run.engine.types import ModelCard
from gpt2run.errors import UserError
from gpt2run.text.template import Template, read_template, template_files
from gpt2run.text.tokenizer import Tokenizer
from gpt2run.text.vocabulary import Vocabulary

TOKENIZERS_KEPT = 4  # about 45 MB each, for GPT-2's vocabulary
NAMES_KEPT = 4096


@dataclass(frozen=True)
class ServedModel:
    card: ModelCard
    tokenizer: Tokenizer
    template: Template | None
    max_length: int | None = None
    address: str | None = None  # of its runner

    def shared_tokens(self, prompts: list[list[int]]) -> int:
        """How many first tokens of each of these are the template's own text."""
        if not self.template:
            return 0
        own = _fixed_start(self.tokenizer, self.template.prompt)
        columns = zip(own, *prompts, strict=False)
        return sum(1 for _ in itertools.takewhile(lambda ids: len(set(ids)) == 1, columns))

    def capped(self, new_tokens: int) -> int:
        """Lowered to the server's and the template's limits."""
        limits = (self.max_length, self.template.length if self.template else None)
        return min([new_tokens, *filter(None, limits)])


@functools.lru_cache(TOKENIZERS_KEPT)
def _fixed_start(tokenizer: Tokenizer, prompt: str) -> list[int]:
    return tokenizer.encode(next(iter(string.Formatter().parse(prompt)), ("",))[0])


class ServedModels:
    """A name from a request is only ever a key. Models with equal vocabularies share a tokenizer.

    The caches are replaced whole or changed by one statement, so threads need no lock.
    """

    def __init__(
        self,
        template: Path | None,
        reserved_fields: frozenset[str],
        max_length: int | None = None,
        address: str | None = None,
    ) -> None:
        self._max_length, self._address = max_length, address
        self._described: dict[str, tuple[ModelCard, str]] = {}
        self._tokenizers: dict[str, Tokenizer] = {}  # by key, least recently used first
        files = template_files(template)
        self._templates = {name: read_template(file) for name, file in files.items()}
        for name, each in self._templates.items():
            if taken := each.fields.keys() & reserved_fields:
                raise UserError(
                    f"{files[name]}: {min(taken)} is a request field; pick another name"
                )

    def names(self) -> list[str]:
        return ask(wire.ListModels(), wire.ModelNames, address=self._address).names

    def template(self, name: str) -> Template | None:
        return self._templates.get(name) or self._templates.get(None)

    def require_templates_used(self, names: Iterable[str]) -> None:
        """A misnamed file would leave its model without the rules that were meant for it."""
        if unused := self._templates.keys() - {None, *names}:
            raise UserError(f"the template {unused.pop()}.toml is named after no model")

    def get(
        self, name: str = "", client: socket.socket | None = None, deadline_s: float | None = None
    ) -> ServedModel:
        """The first use of a model waits until the runner has fetched it."""
        tokenizers = self._tokenizers
        card, key = self._described.get(name, (None, ""))
        tokenizer = tokenizers.get(key)
        if card is None or tokenizer is None:
            with connect(self._address) as channel:
                channel.send(wire.Describe(name, list(tokenizers), deadline_s))
                found = channel.expect(wire.Description, None, client)
            card, key = found.card, found.vocabulary_key
            tokenizer = tokenizers.get(key) or self._tokenizers.get(key)
            if tokenizer is None:
                tokenizer = self.learn_vocabulary(key, found.vocabulary_json or b"")
            if len(self._described) >= NAMES_KEPT:
                self._described = {}
            self._described[name] = card, key
        self._keep(key, tokenizer)
        return ServedModel(
            card, tokenizer, self.template(card.name), self._max_length, self._address
        )

    def learn_vocabulary(self, key: str, vocabulary_json: bytes) -> Tokenizer:
        tokenizer = Tokenizer(msgspec.json.decode(vocabulary_json, type=Vocabulary))
        self._keep(key, tokenizer)
        return tokenizer

    def _keep(self, key: str, tokenizer: Tokenizer) -> None:
        others = [pair for pair in self._tokenizers.items() if pair[0] != key]
        self._tokenizers = dict([*others, (key, tokenizer)][-TOKENIZERS_KEPT:])
