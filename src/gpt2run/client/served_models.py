"""What a worker knows of each model: its limits, its tokenizer and its template."""

import functools
import socket
from dataclasses import dataclass

import msgspec

from gpt2run import wire
from gpt2run.client.channel import ask, connect
from gpt2run.client.errors import ApiError
from gpt2run.engine.types import Job, ModelCard
from gpt2run.host.machine import return_freed_memory
from gpt2run.settings import PUBLIC_LENGTH, Settings
from gpt2run.text.chat import Chat
from gpt2run.text.chat_template import ChatTemplate
from gpt2run.text.template import Template
from gpt2run.text.tokenizer import Tokenizer
from gpt2run.text.vocabulary import Vocabulary

TOKENIZERS_KEPT = 4  # about 45 MB each, for GPT-2's vocabulary
NAMES_KEPT = 4096
# A chat without a length may write this much. A rate limit sets aside all that it may use.
LONGEST_REPLY, METERED_REPLY = 8192, 512

_chat_template = functools.lru_cache(TOKENIZERS_KEPT)(ChatTemplate)


def public_length(template: Template | None) -> int:
    """The most new tokens that a stranger gets in one text."""
    return max(PUBLIC_LENGTH, (template and template.length) or 0)


@dataclass(frozen=True)
class ServedModel:
    card: ModelCard
    tokenizer: Tokenizer
    template: Template | None
    max_length: int | None = None
    address: str | None = None  # of its runner
    is_metered: bool = False

    def capped(self, new_tokens: int) -> int:
        """Lowered to the server's and the template's limits."""
        limits = (self.max_length, self.template.length if self.template else None)
        return min([new_tokens, *filter(None, limits)])

    def alternative(self, token_id: int, job: Job) -> bytes:
        """The bytes of a token that was not drawn. One that would end the text has none."""
        ends = job.stop_at_end_token and token_id in self.card.end_ids
        return b"" if ends else self.tokenizer.token_bytes(token_id)

    @property
    def chat_length(self) -> int:
        """The most new tokens for a chat that names none. A chat model ends its turn itself."""
        if isinstance(self.chat, Chat):
            return self.card.n_ctx // 4
        return METERED_REPLY if self.is_metered else LONGEST_REPLY

    @property
    def is_for_chat(self) -> bool:
        """Whether it or its template was made for taking turns."""
        if not self.template:
            return bool(self.tokenizer.chat_template or self.tokenizer.turn_marker)
        return bool(self.template.chat) or self._uses_its_own_format

    @property
    def _uses_its_own_format(self) -> bool:
        """An owner's [chat] wins. The model's own template has no place for a prompt or fields."""
        template = self.template or Template()
        shapes_prompts = template.chat or template.fields or template.prompt != "{prefix}"
        return bool(self.tokenizer.chat_template) and not shapes_prompts

    @property
    def chat(self) -> Chat | ChatTemplate:
        if self._uses_its_own_format:
            return _chat_template(self.tokenizer)
        if not self.template:
            marker = self.tokenizer.turn_marker
            return Chat.ended_by(marker) if marker else Chat()
        if not self.template.chat:
            raise ApiError(
                "this model's template has no [chat], so it cannot chat. Send a prompt to "
                "/v1/completions (`client.completions.create`)."
            )
        return self.template.chat


class ServedModels:
    """A name from a request is only ever a key. Models with equal vocabularies share a tokenizer.

    The caches are replaced whole or changed by one statement, so threads need no lock.
    """

    def __init__(self, settings: Settings, address: str | None = None) -> None:
        self._settings, self._address = settings, address
        self._described: dict[str, tuple[ModelCard, str]] = {}
        self._tokenizers: dict[str, Tokenizer] = {}  # by key, least recently used first
        self._templates: dict[str, Template] = {}

    def templates(self) -> dict[str, Template | None]:
        """Of all the models, the default first. A model's own is known once it has been fetched."""
        listed = ask(wire.ListModels(list(self._templates)), wire.ModelNames, address=self._address)
        self._templates |= listed.templates
        return {name: self._templates.get(name) for name in listed.names}

    def get(
        self, name: str = "", client: socket.socket | None = None, deadline_s: float | None = None
    ) -> ServedModel:
        """The first use of a model waits until the runner has fetched it."""
        tokenizers = self._tokenizers
        card, key = self._described.get(name, (None, ""))
        tokenizer = tokenizers.get(key)
        if card is None or tokenizer is None:
            question = wire.Describe(name, list(tokenizers), list(self._templates), deadline_s)
            with connect(self._address) as channel:
                channel.send(question)
                found = channel.expect(wire.Description, None, client)
            card, key = found.card, found.vocabulary_key
            tokenizer = tokenizers.get(key) or self._tokenizers.get(key)
            if found.template:
                self._templates.setdefault(card.name, found.template)
            if tokenizer is None:
                tokenizer = self.learn_vocabulary(key, found.vocabulary_json or b"")
            if len(self._described) >= NAMES_KEPT:
                self._described = {}
            self._described[name] = card, key
        self._keep(key, tokenizer)
        template = self._templates.get(card.name)
        max_length = self._settings.max_length
        if self._settings.public_limits and not max_length:
            max_length = public_length(template)
        is_metered = bool(self._settings.rate_limit)
        return ServedModel(card, tokenizer, template, max_length, self._address, is_metered)

    def learn_vocabulary(self, key: str, vocabulary_json: bytes) -> Tokenizer:
        tokenizer = Tokenizer(msgspec.json.decode(vocabulary_json, type=Vocabulary))
        return_freed_memory()  # Building it takes twice what it keeps.
        self._keep(key, tokenizer)
        return tokenizer

    def _keep(self, key: str, tokenizer: Tokenizer) -> None:
        others = [pair for pair in self._tokenizers.items() if pair[0] != key]
        self._tokenizers = dict([*others, (key, tokenizer)][-TOKENIZERS_KEPT:])
