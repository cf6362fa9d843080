"""A prompt format: a hidden prefix with named fields, and what is cut from the reply."""

import difflib
import re
import string
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from gpt2run.console.wording import excerpt
from gpt2run.errors import UserError
from gpt2run.host.decoding import NotText, decode_text

Marker = Annotated[str, Meta(min_length=1, max_length=256)]
_FILE_NAME = re.compile(r"(.+?)(\.toml)+(\.txt)?", re.IGNORECASE)  # Notepad adds the .txt


class FieldError(ValueError):
    def __init__(self, name: str, problem: str) -> None:
        super().__init__(f"{name}: {problem}")
        self.name = name


class Rule(Struct, frozen=True, forbid_unknown_fields=True):
    """What one field accepts. Values are compared without regard to case or outer spaces."""

    default: str = ""
    required: bool = False
    allowed: list[str] = []
    refused: list[str] = []
    refused_within: list[Marker] = []
    max_length: Annotated[int, Meta(ge=1)] | None = None
    label: str = ""

    def accept(self, name: str, value: str) -> str:
        if not value.strip() and (self.required or self.allowed or not value):
            if self.required:
                raise FieldError(name, "is required")
            return self.default
        if self.max_length and len(value) > self.max_length:
            raise FieldError(
                name, f"may have at most {self.max_length} characters; got {len(value)}"
            )
        folded = _fold(value)
        if folded in map(_fold, self.refused):
            raise FieldError(name, f"may not be {excerpt(value)}")
        for part in self.refused_within:
            if part.casefold() in value.casefold():
                raise FieldError(name, f"may not contain {excerpt(part)}")
        for choice in self.allowed:
            if _fold(choice) == folded:
                return choice  # spelt as the model saw it in training
        if self.allowed:
            raise FieldError(name, f"must be one of {self.allowed[:20]}; got {excerpt(value)}")
        return value


class Template(Struct, frozen=True, forbid_unknown_fields=True):
    prompt: str = "{prefix}"  # what the model sees
    reply: str = "{prefix}"  # what the reply starts with in its place
    end: Marker | None = None
    cut: list[Marker] = []  # removed from the generated text
    length: Annotated[int, Meta(ge=1)] | None = None  # the default, and the most
    fields: dict[str, Rule] = {}

    def __post_init__(self) -> None:
        used = _placeholders(self.prompt) | _placeholders(self.reply)
        if unused := self.fields.keys() - used:
            raise ValueError(f"the field {min(unused)} is in neither `prompt` nor `reply`")
        if undeclared := used - self.fields.keys() - {"prefix"}:
            raise ValueError(f"{{{min(undeclared)}}} needs a table [fields.{min(undeclared)}]")

    @property
    def takes_prefix(self) -> bool:
        return "prefix" in _placeholders(self.prompt)

    def fill(self, given: Mapping[str, str]) -> tuple[str, str]:
        """The prompt and the reply's opening. A value is put in once, and never read again."""
        rules = {"prefix": Rule()} | self.fields
        values = {name: rule.accept(name, given.get(name, "")) for name, rule in rules.items()}
        opening = values if self.takes_prefix else values | {"prefix": ""}
        return self.prompt.format_map(values), self.reply.format_map(opening)


def template_files(path: Path | None) -> dict[str | None, Path]:
    """By the name of the model that each is for. None stands for every model."""
    if not path or not path.is_dir():
        return {None: path} if path else {}
    try:
        files = sorted(file for file in path.iterdir() if not file.name.startswith("."))
    except OSError as error:
        raise UserError(f"cannot list the templates in {path}: {error.strerror}") from None
    found: dict[str | None, Path] = {}
    for file in files:
        if (named := _FILE_NAME.fullmatch(file.name)) and found.setdefault(named[1], file) != file:
            raise UserError(f"{found[named[1]]} and {file} are for the same model; remove one")
    for file in files:
        name = file.name.partition(".")[0]
        is_a_copy = any(file.name.startswith(f"{model}.") for model in found)
        if not is_a_copy and _is_misnamed_template(file):
            raise UserError(f"{file} would not be used as a template; name it {name}.toml")
    if not found:
        names = excerpt(", ".join(file.name for file in files), 200) if files else "nothing"
        raise UserError(f"{path}: expected templates named MODEL.toml, found {names}")
    return found


def _is_misnamed_template(file: Path) -> bool:
    """A folder of templates may also hold notes, and the files that they name."""
    try:
        small = file.is_file() and file.stat().st_size < 2**20
        keys = tomllib.loads(decode_text(file.read_bytes())) if small else {}
    except (OSError, ValueError):
        keys = {}
    return ".toml" in file.name.lower() or not keys.keys().isdisjoint(Template.__struct_fields__)


def read_template(path: Path) -> Template:
    try:
        text = decode_text(path.read_bytes())
        if not (values := tomllib.loads(text)):  # which would serve the model without its rules
            raise ValueError("it is empty")
        _require_known(values, Template, "")
        rules = values.get("fields")
        for name, rule in rules.items() if isinstance(rules, dict) else ():
            _require_known(rule, Rule, f" in [fields.{name}]")
        return msgspec.convert(values, Template)
    except OSError as error:
        raise UserError(f"cannot read the template {path}: {error.strerror}") from None
    except NotText as error:
        raise UserError(f"the template {path}: expected TOML, found {error}") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"the template {path} is not TOML: {error}") from None
    except (ValueError, msgspec.ValidationError) as error:
        raise UserError(f"the template {path}: {str(error).replace('`$.', '`')}") from None


def _require_known(table: object, kind: type[Struct], where: str) -> None:
    keys = kind.__struct_fields__
    if isinstance(table, dict) and (unknown := table.keys() - keys):
        close = difflib.get_close_matches(min(unknown), keys, n=1)
        hint = f"did you mean `{close[0]}`?" if close else f"the keys are {', '.join(keys)}"
        raise ValueError(f"there is no key {excerpt(min(unknown))}{where}; {hint}")


def _placeholders(text: str) -> set[str]:
    names = set()
    for _, name, options, conversion in string.Formatter().parse(text):
        if name is not None:
            if options or conversion or not re.fullmatch(r"[A-Za-z]\w*", name):
                raise ValueError(f"{{{name}}} is no plain field name; write a brace as two")
            names.add(name)
    return names


def _fold(value: str) -> str:
    return value.strip().casefold()
