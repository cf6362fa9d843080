"""What a worker knows of each model: its limits, its tokenizer and its template."""

import contextlib
import socket
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from gpt2run import wire
from gpt2run.client.channel import ask, connect
from gpt2run.client.fields import require_own_names
from gpt2run.engine.types import ModelCard, Refusal, Refused
from gpt2run.errors import UserError
from gpt2run.text.template import Template
from gpt2run.text.template_file import bundled_template, read_template, template_paths_by_model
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

    def capped(self, new_tokens: int) -> int:
        """Lowered to the server's and the template's limits."""
        limits = (self.max_length, self.template.length if self.template else None)
        return min([new_tokens, *filter(None, limits)])


class ServedModels:
    """A name from a request is only ever a key. Models with equal vocabularies share a tokenizer.

    The caches are replaced whole or changed by one statement, so threads need no lock.
    """

    def __init__(
        self,
        template: Path | None,
        max_length: int | None = None,
        address: str | None = None,
    ) -> None:
        self._max_length, self._address = max_length, address
        self._described: dict[str, tuple[ModelCard, str]] = {}
        self._tokenizers: dict[str, Tokenizer] = {}  # by key, least recently used first
        self._bundled: dict[str, Template] = {}
        files = template_paths_by_model(template)
        self._templates = {name: read_template(file) for name, file in files.items()}
        for name, each in self._templates.items():
            require_own_names(each, files[name])

    def names(self) -> list[str]:
        """It also learns the templates of models that only other workers have used."""
        listed = ask(wire.ListModels(list(self._bundled)), wire.ModelNames, address=self._address)
        for name, files in listed.template_files.items():
            with contextlib.suppress(Refused):  # a request to that model says what is wrong
                self._learn_template(name, files)
        return listed.names

    def template(self, name: str) -> Template | None:
        """`--template` wins over a model's own, which is known once the model has been fetched."""
        return self._templates.get(name) or self._templates.get(None) or self._bundled.get(name)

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
            self._learn_template(card.name, found.template_files)
            if tokenizer is None:
                tokenizer = self.learn_vocabulary(key, found.vocabulary_json or b"")
            if len(self._described) >= NAMES_KEPT:
                self._described = {}
            self._described[name] = card, key
        self._keep(key, tokenizer)
        return ServedModel(
            card, tokenizer, self.template(card.name), self._max_length, self._address
        )

    def _learn_template(self, name: str, files: dict[str, bytes]) -> None:
        if not files or self.template(name):
            return
        try:
            template = bundled_template(files, name)
            require_own_names(template, f"the template of {name}")
        except UserError as error:
            raise Refused(Refusal("model_unavailable", str(error))) from None
        self._bundled[name] = template

    def learn_vocabulary(self, key: str, vocabulary_json: bytes) -> Tokenizer:
        tokenizer = Tokenizer(msgspec.json.decode(vocabulary_json, type=Vocabulary))
        self._keep(key, tokenizer)
        return tokenizer

    def _keep(self, key: str, tokenizer: Tokenizer) -> None:
        others = [pair for pair in self._tokenizers.items() if pair[0] != key]
        self._tokenizers = dict([*others, (key, tokenizer)][-TOKENIZERS_KEPT:])
