"""Reads the file of items that an owner has chosen for a site."""

from pathlib import PurePath

from gpt2run.host.decoding import decode_text
from gpt2run.text.items.formats import FORMATS, TEXT, Row, Text, written_columns
from gpt2run.text.items.item import Item, Part, make_item
from gpt2run.text.template import Template

MOST_BYTES = 2**23


def read_rows(template: Template, data: bytes) -> list[Row]:
    """Raises `ValueError` with the line of the first row that is not a whole item."""
    if not (kind := FORMATS.get(PurePath(template.site.items).suffix.lower())):
        raise ValueError('expected a .csv, .jsonl or .txt file; in Excel, save it as "CSV UTF-8"')
    if len(data) > MOST_BYTES:
        raise ValueError(f"it may have at most {MOST_BYTES // 2**20} MiB")
    written = [TEXT] if kind is Text else written_columns(template, template.groups)
    text = decode_text(data)
    if not text.strip():
        raise ValueError("it is empty")
    rows, torn, lines = kind(written, list(template.fields)).read(text)
    if torn:
        line = text[: len(text) - len(torn.lstrip())].count("\n") + 1
        raise ValueError(f"line {line} begins an item that has no end")
    for line, row in zip(lines, rows, strict=True):
        if missing := [name for name in written if name not in row]:
            raise ValueError(f"line {line} has no cell for {missing[0]}")
        if not any(row[name].strip() for name in written):
            raise ValueError(f"line {line} has no {' or '.join(written)}; delete the whole row")
    if not rows:
        raise ValueError("it holds no items")
    return rows


def item_of_row(model: str, template: Template, row: Row) -> Item:
    """The owner has read it, so none of its words count as a visitor's."""
    values = {name: row.get(name, "") for name in [*template.fields, "prefix"]}
    if groups := {name: row[name] for name in template.groups if name in row}:
        return make_item(model, template, values, groups, "", "owner")
    column = written_columns(template, [])[0]
    text, opening = row.get(column, row.get(TEXT, "")), template.reply.format_map(values).lstrip()
    if text.startswith(opening):
        return make_item(model, template, values, {}, text.removeprefix(opening), "owner")
    return Item(model, [Part("model", text)])
