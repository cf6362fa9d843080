"""One finished item, as parts that each say who wrote them."""

import hashlib
import re
import string
from collections.abc import Iterator, Mapping
from typing import Literal

from msgspec import Struct

from gpt2run.text.template import Template

Author = Literal["model", "owner", "visitor"]

ID_LETTERS = 12
LONGEST_HEADING = 80
_HEADING_NAME = re.compile(r"(^|_)(name|title|headline)$", re.IGNORECASE)


class Part(Struct, frozen=True, array_like=True, omit_defaults=True):
    """A named value, or without a name a stretch of the item's text.

    An empty one stands for a visitor's words that the model was given, and that the item omits.
    """

    author: Author
    value: str
    name: str = ""
    own_label: str = ""  # It is empty if the name gives the label.

    @property
    def label(self) -> str:
        return self.own_label or as_label(self.name)


class Item(Struct, frozen=True, array_like=True):
    """Links store this as it is declared here, so a change needs a new version of the token."""

    model: str
    parts: list[Part]

    @property
    def is_prose(self) -> bool:
        return not self.parts[0].name

    @property
    def text(self) -> str:
        if self.is_prose:
            return "".join(part.value for part in self.parts).strip()
        return "\n".join(f"{part.label}: {part.value}" for part in self.parts)

    @property
    def fields(self) -> dict[str, str]:
        return {part.name: part.value for part in self.parts if part.name}

    @property
    def id(self) -> str:
        """Owners keep these in `withdrawn`. Labels, letter case and spacing play no part."""
        values = [self.text] if self.is_prose else [part.value for part in self.parts]
        folded = "\n".join(sorted(" ".join(value.casefold().split()) for value in values))
        return hashlib.sha256(folded.encode()).hexdigest()[:ID_LETTERS]

    @property
    def has_visitors_words(self) -> bool:
        return any(part.author == "visitor" for part in self.parts)

    @property
    def heading(self) -> Part | None:
        short = [part for part in self.parts if part.name and len(part.value) <= LONGEST_HEADING]
        named = (part for part in short if _HEADING_NAME.search(part.name))
        written = (part for part in short if part.author == "model")
        return next(named, None) or next(written, None)

    @property
    def title(self) -> str:
        """A preview cannot mark a visitor's words, so this and the summary leave them out."""
        heading = self.heading
        if heading and heading.author != "visitor":
            return _one_line(heading.value, LONGEST_HEADING)
        return _one_line(self.summary, LONGEST_HEADING)

    @property
    def summary(self) -> str:
        if self.is_prose:
            shown = [part for part in self.parts if part.value]
            texts = ["…" if part.author == "visitor" else part.value for part in shown]
            return _one_line("".join(texts), 300)
        heading = self.heading
        shown = [part for part in self.parts if part.author != "visitor"]
        below_the_heading = [part for part in shown if part != heading]
        return _one_line(" · ".join(part.value for part in below_the_heading or shown), 300)


def as_label(name: str) -> str:
    words = "opening words" if name == "prefix" else name.replace("_", " ")
    return words[:1].upper() + words[1:]


def make_item(
    model: str,
    template: Template,
    values: Mapping[str, str],
    groups: Mapping[str, str],
    new_text: str,
    typed_by: Author = "visitor",
) -> Item:
    """`values` filled the template. `typed_by` wrote those that the template does not offer."""

    def author(name: str) -> Author:
        return "owner" if template.offers(name, values[name]) else typed_by

    if not any(value.strip() for value in groups.values()):
        opening: list[Part] = []
        for text, name, *_ in string.Formatter().parse(template.reply):
            opening += [Part("owner", text), *([Part(author(name), values[name])] if name else [])]
        prose = Item(model, [part for part in (*opening, Part("model", new_text)) if part.value])
        if "visitor" in map(author, values) and not prose.has_visitors_words:
            return Item(model, [*prose.parts, Part("visitor", "")])
        return prose

    def parts() -> Iterator[Part]:
        for name in [name for name in values if name not in groups]:
            label = template.fields[name].label if name in template.fields else ""
            own_label = label if label != as_label(name) else ""
            yield Part(author(name), values[name].strip(), name, own_label)
        yield from (Part("model", value.strip(), name) for name, value in groups.items())

    return Item(model, [part for part in parts() if part.value])


def _one_line(text: str, most: int) -> str:
    line = " ".join(text.split())
    return line if len(line) <= most else line[: most - 1].rstrip() + "…"
