"""A prompt format: a hidden prefix with named fields, and what is cut from the reply."""

import itertools
import re
import string
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

from gpt2run.console.wording import excerpt
from gpt2run.sampling import SAMPLING_FIELDS
from gpt2run.text.bans import BanList
from gpt2run.text.chat import Chat
from gpt2run.text.regex_syntax import group_names

Marker = Annotated[str, Meta(min_length=1, max_length=256)]

# A template may not give these names to its own fields. The set never grows, or a template that was
# valid would stop being so. A template's field that has the name of a later request field wins.
RESERVED_FIELDS = frozenset(
    (
        *("best_of", "deadline_ms", "echo", "frequency_penalty", "ignore_eos", "include_prefix"),
        *("length", "logit_bias", "logprobs", "max_tokens", "min_p", "min_tokens", "model", "n"),
        *("nsamples", "presence_penalty", "prompt", "repetition_penalty", "seed", "stop", "stream"),
        *("stream_options", "suffix", "temperature", "top_k", "top_p", "truncate", "user"),
    )
)


class Filled(NamedTuple):
    """The prompt is `head + prefix + tail`. Only the prefix may ever leave the context."""

    head: str
    prefix: str
    tail: str
    opening: str  # what the reply starts with

    @property
    def prompt(self) -> str:
        return self.head + self.prefix + self.tail


class FieldError(ValueError):
    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name}: {problem}")
        self.name, self.problem = name, problem


class Rule(Struct, frozen=True, forbid_unknown_fields=True):
    """What one field accepts. Values are compared without regard to case or outer spaces."""

    default: str = ""
    required: bool = False
    allowed: list[str] = []
    refused: list[str] = []
    refused_within: list[Marker] = []
    max_length: Annotated[int, Meta(ge=1)] | None = None
    label: str = ""

    @property
    def has_stray_default(self) -> bool:
        return bool(self.default and self.allowed) and self._spelling(self.default) is None

    def accept(self, name: str, value: str) -> str:
        if not value.strip() and (self.required or self.allowed or not value):
            if self.required:
                raise FieldError(name, "is required")
            return self._spelling(self.default) or self.default
        if self.max_length and len(value) > self.max_length:
            raise FieldError(
                name, f"may have at most {self.max_length} characters; got {len(value)}"
            )
        if _fold(value) in map(_fold, self.refused):
            raise FieldError(name, f"may not be {excerpt(value)}")
        for part in self.refused_within:
            if part.casefold() in value.casefold():
                raise FieldError(name, f"may not contain {excerpt(part)}")
        if not self.allowed:
            return value
        if (choice := self._spelling(value)) is None:
            raise FieldError(name, f"must be one of {self.allowed[:20]}; got {excerpt(value)}")
        return choice

    def _spelling(self, value: str) -> str | None:
        """That of the allowed value, which the model saw in training."""
        if value in self.allowed:
            return value
        return next((each for each in self.allowed if _fold(each) == _fold(value)), None)


class Bounds(Struct, frozen=True, forbid_unknown_fields=True):
    """A sampling field that callers may set, within limits."""

    default: float
    min: float | None = None
    max: float | None = None


class Page(Struct, frozen=True, forbid_unknown_fields=True):
    """What the visitors' pages say and show."""

    title: str = ""
    description: str = ""
    button: str = ""
    about: str = ""
    accent: str = ""  # Once read, it is six hexadecimal digits.
    image: str = ""  # This and `items` are files' names.
    items: str = ""
    withdrawn: list[str] = []  # Once read, these are items' ids.
    live: bool = True

    def __post_init__(self) -> None:
        if not (self.live or self.items):
            raise ValueError("with `live = false`, `items` must name the items to show")


class Template(Struct, frozen=True, forbid_unknown_fields=True, dict=True):
    prompt: str = "{prefix}"  # what the model sees
    reply: str = "{prefix}"  # what the reply starts with in its place
    end: Marker | None = None
    cut: list[Marker] = []  # removed from the generated text
    length: Annotated[int, Meta(ge=1)] | None = None  # the default, and the most
    fields: dict[str, Rule] = {}
    pattern: str | None = None  # for the new text; its named groups come back as `fields`
    banned: list[str] = []  # in the file, a list or the name of a file with one a line
    max_copied_words: Annotated[int, Meta(ge=2)] | None = None
    novel: list[str] = []  # the pattern's groups whose values no training row may have
    sampling: dict[str, float | Bounds] | None = None
    chat: Chat | None = None
    page: Page | None = None
    page_files: dict[str, bytes] = {}  # This is no key: it holds the files that [page] names.

    def __post_init__(self) -> None:
        used = _placeholders(self.prompt) | _placeholders(self.reply)
        if unused := self.fields.keys() - used:
            raise ValueError(f"the field {min(unused)} is in neither `prompt` nor `reply`")
        if undeclared := used - self.fields.keys() - {"prefix"}:
            raise ValueError(f"{{{min(undeclared)}}} needs a table [fields.{min(undeclared)}]")
        if taken := self.fields.keys() & RESERVED_FIELDS:
            raise ValueError(f"{min(taken)} is a request field; pick another name")
        if unknown := set(self.novel) - set(self.groups):
            raise ValueError(f"`novel` names {min(unknown)}, which is no group of `pattern`")
        for name, rule in (self.sampling or {}).items():
            if name not in SAMPLING_FIELDS:
                raise ValueError(f"[sampling] has no {name}; it has {', '.join(SAMPLING_FIELDS)}")
            values = (rule.min, rule.default, rule.max) if isinstance(rule, Bounds) else (rule,)
            least, most = SAMPLING_FIELDS[name].least, SAMPLING_FIELDS[name].most
            given = [least, *(value for value in values if value is not None), most]
            if not all(a <= b for a, b in itertools.pairwise(given)):
                raise ValueError(
                    f"[sampling] {name} goes from {least} to {most}, with min <= default <= max"
                )

    @cached_property
    def bans(self) -> BanList:
        """Raises `ValueError` for an entry that cannot be enforced."""
        return BanList(self.banned)

    @property
    def site(self) -> Page:
        return self.page or Page()

    @cached_property
    def withdrawn(self) -> frozenset[str]:
        return frozenset(self.site.withdrawn)

    @property
    def has_an_end(self) -> bool:
        """If not, the length is the only end that it gives a text."""
        return bool(self.end or self.pattern)

    @property
    def takes_prefix(self) -> bool:
        return "prefix" in _placeholders(self.prompt)

    @cached_property
    def groups(self) -> list[str]:
        return group_names(self.pattern or "")

    @property
    def own_text(self) -> list[str]:
        """The prompt's fixed parts, and the markers."""
        parts = [text for text, *_ in string.Formatter().parse(self.prompt)]
        return [text for text in (*parts, self.end, *self.cut) if text]

    def offers(self, name: str, value: str) -> bool:
        """Whether a field's value is the template's own, and not a caller's free text."""
        rule = self.fields.get(name, Rule())
        return not value or value == rule.default or value in rule.allowed

    def accept(self, given: Mapping[str, str], without_prefix: bool = False) -> dict[str, str]:
        """The value of each field, and of the prefix."""
        rules = self.fields | {"prefix": self.fields.get("prefix", Rule())}
        if without_prefix:  # A chat puts its turns there.
            rules["prefix"] = Rule()
        values = {name: rule.accept(name, given.get(name, "")) for name, rule in rules.items()}
        return values if self.takes_prefix else values | {"prefix": ""}

    def fill(self, given: Mapping[str, str], without_prefix: bool = False) -> Filled:
        """A value is put in once, and never read again."""
        values = self.accept(given, without_prefix)
        free = [name for name, value in values.items() if not self.offers(name, value)]
        for name in free:
            self.require_harmless(name, values[name])
        opening = self.reply.format_map(values)
        if self.banned and free and opening not in values.values():
            fixed = self.reply.format_map(values | dict.fromkeys(free, "."))
            if self.bans.occurs_in(opening) and not self.bans.occurs_in(fixed):
                raise FieldError(free[-1], "makes a word that is not allowed here")
        head, is_head, rest = "", True, ""
        for text, field, *_ in string.Formatter().parse(self.prompt):
            if is_head and field == "prefix":
                head, is_head = head + text, False
            elif is_head:
                head += text + values.get(field or "", "")
            else:
                rest += text + values.get(field or "", "")
        return Filled(head, values["prefix"], rest, opening)

    def require_harmless(self, name: str, value: str) -> None:
        """A marker in a value would forge the hidden prompt, and a value is shown in the reply."""
        special = re.findall(r"<\|\w+\|>", "".join(self.own_text))
        for marker in filter(None, (self.end, *self.cut, *special)):
            if marker in value and (marker.strip() or marker in self.prompt):
                raise FieldError(name, f"may not contain {excerpt(marker)}")
        if self.banned and self.bans.occurs_in(value):
            raise FieldError(name, "holds a word that is not allowed here")


KEYS = tuple(name for name in Template.__struct_fields__ if name != "page_files")


def _placeholders(text: str) -> set[str]:
    names = set()
    for _, name, options, conversion in string.Formatter().parse(text):
        if name is not None:
            if options or conversion or not (name[:1].isalpha() and f"_{name}".isidentifier()):
                raise ValueError(f"{{{name}}} is no plain field name; write a brace as two")
            names.add(name)
    return names


def _fold(value: str) -> str:
    return value.strip().casefold()
