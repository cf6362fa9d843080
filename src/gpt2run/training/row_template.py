"""Works out the template that serves a model which was trained on a table's rows."""

import math
import re
import tomllib
from typing import NamedTuple

import msgspec
import tomlkit
from tomlkit.items import String

from gpt2run.text.corpus_index import count_words
from gpt2run.text.template import Template
from gpt2run.text.tokenizer import Tokenizer
from gpt2run.training.columns import (
    Form,
    choices_of,
    escaped,
    form_of,
    is_own_to_a_row,
    why_no_choices,
)
from gpt2run.training.corpus import Corpus
from gpt2run.training.row_format import RowFormat
from gpt2run.training.row_reading import readings

COPIED_WORDS = 8  # These are beyond the words that the format and the choices dictate.
LENGTH_MARGIN = 1.25
_BANNED_HINT = 'banned = "banned.txt"  # a file beside this one, with a word on each line'


class Markers(NamedTuple):
    """The text before and after each row."""

    start: str
    end: str


class RowTemplate(NamedTuple):
    text: str
    decisions: list[str]  # There is a sentence for each column.
    misfits: list[int]  # These rows do not get their own cells back.

    @property
    def template(self) -> Template:
        return msgspec.convert(tomllib.loads(self.text), Template)


def row_template(
    corpus: Corpus, markers: Markers, tokenizer: Tokenizer, n_ctx: int, run_name: str
) -> RowTemplate:
    """The leading columns that have few values are asked for, and the model writes the rest."""
    file = tomlkit.document()
    if not (form := corpus.format):
        file.add(tomlkit.comment("Written by gpt2run finetune. You may edit it."))
        file["prompt"], file["end"] = braced(markers.start) + "{prefix}", markers.end
        if not choices_of(corpus.rows):
            file["max_copied_words"] = COPIED_WORDS
        file.add(tomlkit.comment(_BANNED_HINT))
        return RowTemplate(file.as_string(), [], [])

    names, values = list(form.columns), corpus.values
    choices = {name: found for name in names if (found := choices_of(values[name]))}
    n_asked = next(at for at, name in enumerate(names) if name not in choices or name == names[-1])
    asked, forms = names[:n_asked], _written_forms(form, values, choices, n_asked)

    # A token begins with its space, so the model has to write the spaces that end the prompt.
    before = form.literals[n_asked]
    opening = "".join(
        f"{braced(form.literals[at])}{{{name}}}" for at, name in enumerate(asked)
    ) + braced(before.rstrip())
    pattern = escaped(before[len(before.rstrip()) :])
    for name, after in zip(forms, form.literals[n_asked + 1 :], strict=True):
        pattern += f"(?P<{name}>{forms[name].expression}){escaped(after)}"

    def size(text: str) -> int:
        return len(tokenizer.encode(text))

    longest = {name: max(choices[name], key=size) for name in asked}
    room = n_ctx - 1 - size(markers.start + opening.format_map(longest))
    rows = sorted(corpus.rows, key=len)[-200:]
    length = math.ceil(LENGTH_MARGIN * max(map(size, rows))) + size(markers.end)
    example = _string(form.text).as_string()
    file.add(
        tomlkit.comment(f"Written by gpt2run finetune for rows like {example}. You may edit it.")
    )
    file["prompt"] = braced(markers.start) + opening
    file["reply"] = opening
    file["end"] = markers.end
    file["length"] = max(1, min(length, room))
    file["pattern"] = _string(pattern)
    novel: list[str] = []
    if free := [name for name in forms if name not in choices]:
        dictated = count_words(" ".join(form.literals))
        dictated += sum(max(map(count_words, found)) for found in choices.values())
        file["max_copied_words"] = most = COPIED_WORDS + dictated
        if novel := [name for name in free if is_own_to_a_row(values[name], forms[name], most)]:
            file["novel"] = novel
    file.add(tomlkit.comment(_BANNED_HINT))
    if asked:
        file["fields"] = {name: _field(form.columns[name], choices[name]) for name in asked}
    file["page"] = {"title": _capitalised(" ".join(re.findall(r"[^\W_]+", run_name)))}
    temperature = tomlkit.value("{ default = 0.8, min = 0.5, max = 1.1 }")
    file["sampling"] = {"temperature": temperature, "top_p": 0.95}

    def decision(name: str) -> str:
        if name in asked:
            return f"visitors choose one of {len(choices[name])} values"
        said = f"the model writes {forms[name].description}"
        if name in novel:
            return f"{said}, and never a training row's"
        if name in choices:
            return f"{said}. For a selector, put it at the start of --format"
        said += ", and may repeat a training row's"
        is_next = name == names[n_asked] != names[-1] and not forms[name].is_number
        return f"{said}. It has no selector: {why_no_choices(values[name])}" if is_next else said

    made = RowTemplate(file.as_string(), [f"{form.columns[n]}: {decision(n)}" for n in names], [])
    read = zip(readings(made.template, corpus.rows, values), *values.values(), strict=True)
    return made._replace(misfits=[at for at, (back, *cells) in enumerate(read) if back != cells])


def _written_forms(
    form: RowFormat, values: dict[str, list[str]], choices: dict[str, list[str]], first: int
) -> dict[str, Form]:
    forms: dict[str, Form] = {}
    # In each row, this follows the column and its separator.
    rests = [""] * len(next(iter(values.values())))
    for at, name in reversed(list(enumerate(form.columns))[first:]):
        after = form.literals[at + 1]
        if name in choices:
            allowed = sorted(choices[name], key=len, reverse=True)
            forms[name] = Form("|".join(map(escaped, allowed)), f"one of {len(allowed)} values")
        else:
            forms[name] = form_of(values[name], after, form.literals, rests)
        rests = [cell + after + rest for cell, rest in zip(values[name], rests, strict=True)]
    return dict(reversed(forms.items()))


def _field(column: str, choices: list[str]) -> dict[str, object]:
    return {
        "label": _capitalised(column.strip()),
        "default": choices[0],
        "allowed": sorted(choices),
    }


def _capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def braced(text: str) -> str:
    """With its braces doubled, so that a template takes none of it for a field."""
    return text.replace("{", "{{").replace("}", "}}")


def _string(text: str) -> String:
    """In single quotes where that saves doubling its backslashes."""
    return tomlkit.string(text, literal="\\" in text and "'" not in text and text.isprintable())
