"""Reads templates from their files, on a disk or in a bundle."""

import csv
import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from gpt2run.console.wording import excerpt, nearest_or_all
from gpt2run.errors import UserError
from gpt2run.host.decoding import NotText, decode_text
from gpt2run.text.chat import Chat
from gpt2run.text.filenames import BANNED_FILE, NAMED_BY, TEMPLATE_FILE
from gpt2run.text.items.withdrawal import withdrawn_id
from gpt2run.text.page_files import require_usable_files
from gpt2run.text.template import KEYS, Page, Rule, Template

_FILE_NAME = re.compile(r"(.+?)(\.toml)+(\.txt)?", re.IGNORECASE)  # Notepad adds the .txt


def template_paths_by_model(path: Path | None) -> dict[str | None, Path]:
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
    return ".toml" in file.name.lower() or not keys.keys().isdisjoint(KEYS)


def read_templates(path: Path | None, models: Iterable[str]) -> dict[str | None, Template]:
    """Those of `--template`. A misnamed file would leave its model without its rules."""
    files = template_paths_by_model(path)
    if unused := files.keys() - {None, *models}:
        raise UserError(f"the template {unused.pop()}.toml is named after no model")
    return {name: read_template(file) for name, file in files.items()}


def read_template(path: Path) -> Template:
    return _read(path)[0]


def files_of_template(path: Path) -> dict[str, bytes]:
    """A valid template as it travels in a bundle: as TEMPLATE_FILE, and the files it names."""
    return _read(path)[1]


def named_files(template: bytes) -> dict[str, str]:
    """The names that it gives to files, by their names in a bundle.

    A broken template names none here, and is explained when it is read.
    """
    try:
        return _named_files(tomllib.loads(decode_text(template)))
    except ValueError:
        return {}


def _named_files(values: dict[str, Any]) -> dict[str, str]:
    found = {}
    for bundled_as, (*tables, key) in NAMED_BY.items():
        table = values.get(tables[0]) if tables else values
        if isinstance(table, dict) and isinstance(name := table.get(key), str):
            found[bundled_as] = name
    return {bundled: name for bundled, name in found.items() if name or bundled == BANNED_FILE}


def _read(path: Path) -> tuple[Template, dict[str, bytes]]:
    def read(file: Path) -> bytes:
        try:
            return file.read_bytes()
        except OSError as error:
            raise UserError(f"cannot read the template {path}: {error.strerror}: {file}") from None

    files = {TEMPLATE_FILE: read(path)}
    for bundled_as, name in named_files(files[TEMPLATE_FILE]).items():
        files[bundled_as] = read(path.parent / os.path.expanduser(name))
    return _parse(files, str(path), stored=False), files


def bundled_template(files: Mapping[str, bytes], model: str) -> Template:
    """The other way round. What a bundle of version 2 could hold is still read."""
    return _parse(files, f"of {model}", stored=True)


def _decode(data: bytes, stored: bool) -> str:
    try:
        return decode_text(data)
    except NotText:
        if not stored:
            raise
        return data.decode("cp1252").replace("\r\n", "\n")


def _parse(files: Mapping[str, bytes], place: str, stored: bool) -> Template:
    try:
        values = tomllib.loads(_decode(files.get(TEMPLATE_FILE, b""), stored))
        if not values:  # which would serve the model without its rules
            raise ValueError("it is empty")
        if isinstance(name := values.get("banned"), str):
            values["banned"] = _banned_words(files.get(BANNED_FILE, b""), name, stored)
        _require_known(values.get("page"), Page.__struct_fields__, " in [page]")
        _require_known(values.get("chat"), Chat.__struct_fields__, " in [chat]")
        _require_known(values, KEYS, "")
        rules = values.get("fields")
        for name, rule in rules.items() if isinstance(rules, dict) else ():
            _require_known(rule, Rule.__struct_fields__, f" in [fields.{name}]")
        page_files = {n: files.get(n, b"") for n in _named_files(values).keys() - {BANNED_FILE}}
        template = msgspec.convert(values | {"page_files": page_files}, Template)
        if template.page:
            template = replace(template, page=_as_meant(template.page))
        require_usable_files(template)
        for name, rule in template.fields.items():
            if rule.has_stray_default and not stored:
                default = excerpt(rule.default)
                raise ValueError(
                    f"in [fields.{name}], the default {default} is not among `allowed`"
                )
        if template.banned:
            template.bans  # noqa: B018  (It raises for an entry that cannot be enforced.)
        return template
    except NotText as error:
        raise UserError(f"the template {place}: expected TOML, found {error}") from None
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"the template {place} is not TOML: {error}") from None
    except (ValueError, msgspec.ValidationError) as error:
        raise UserError(f"the template {place}: {str(error).replace('`$.', '`')}") from None


def _as_meant(page: Page) -> Page:
    digits = page.accent.strip().removeprefix("#").lower()
    if not re.fullmatch(r"([0-9a-f]{3}){0,2}", digits):
        raise ValueError(f'in [page], `accent` should be as "#7c3aed"; got {excerpt(page.accent)}')
    accent = "".join(2 * digit for digit in digits) if len(digits) == 3 else digits
    return replace(page, accent=accent, withdrawn=list(map(withdrawn_id, page.withdrawn)))


def _banned_words(data: bytes, file_name: str, stored: bool) -> list[str]:
    """One on each line, as an editor or a spreadsheet saves them, with any comments after `# `."""
    try:
        lines = _decode(data, stored).split("\n")
    except NotText as error:
        raise ValueError(f"{file_name}: expected a word on each line, found {error}") from None
    words = []
    for number, line in enumerate(lines, 1):
        line = re.sub(r"(^|\s)#\s.*|\s#$", "", line.strip("\ufeff")).strip()
        if "\ufeff" in line and not stored:
            raise ValueError(f"{file_name}, line {number}: a byte-order mark joins two lines")
        entry = line.strip(",; \t")
        if re.fullmatch(r'"(?:[^"]|"")+"', entry):
            [[entry]] = csv.reader([entry])
        elif re.search(r"\S\s*[;\t\uff0c\u3001]\s*\S|\D,.|.,\D", entry) and not stored:
            raise ValueError(
                f"{file_name}, line {number}: {excerpt(entry)} may be a list or one phrase. Put "
                "each word on a line of its own, or the phrase in double quotes."
            )
        if entry:
            words.append(entry)
    if not words:
        raise ValueError(f"{file_name} holds no words")
    return words


def _require_known(table: object, keys: tuple[str, ...], where: str) -> None:
    if isinstance(table, dict) and (unknown := table.keys() - keys):
        hint = nearest_or_all(min(unknown), keys, quote="`")
        raise ValueError(f"there is no key {excerpt(min(unknown))}{where}; {hint}")
