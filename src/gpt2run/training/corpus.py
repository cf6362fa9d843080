"""Reads the text to train on."""

import codecs
import csv
import io
import logging
from pathlib import Path

from gpt2run.errors import UserError
from gpt2run.models.files import decode_text
from gpt2run.text.vocabulary import END_OF_TEXT

log = logging.getLogger(__name__)


def read_corpus(path: Path, column: str | None = None) -> str:
    """A text file, a CSV file with a text a row, or a folder of them, as gpt-2-simple marks up."""
    texts = [_read_file(file, column) for file in (_files(path) if path.is_dir() else [path])]
    if not any(map(str.strip, texts)):
        raise UserError(f"{path} holds no text to train on")
    return END_OF_TEXT.join(texts)


def _files(path: Path) -> list[Path]:
    return sorted(
        file
        for file in path.rglob("*")
        if file.is_file()
        and not any(p.startswith((".", "__")) for p in file.relative_to(path).parts)
    )


def _read_file(path: Path, column: str | None) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if b"\0" in data and not data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UserError(f"{path}: expected text, found binary data. Save it as UTF-8 text.")
    try:
        text = decode_text(data)
    except UnicodeDecodeError:
        log.warning("%s is not UTF-8; reading it as Windows-1252", path)
        text = decode_text(data.decode("cp1252", "replace").encode())
    if path.suffix.lower() != ".csv":
        return text
    return "".join(f"<|startoftext|>{cell}{END_OF_TEXT}\n" for cell in _cells(path, text, column))


def _cells(path: Path, text: str, column: str | None) -> list[str]:
    """One column below the header row."""
    text = text.lstrip("\n")
    first_line = text.partition("\n")[0]
    if first_line.startswith("sep="):  # Excel's hint
        text = text.partition("\n")[2]
    delimiter = max(",;\t", key=first_line.count)
    several = delimiter in first_line
    try:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=several)
        rows = [row for row in reader if any(row)]
    except csv.Error as error:
        raise UserError(
            f"{path}: expected CSV, found an unclosed quote or worse ({error})"
        ) from None
    names = [name.strip() for name in rows[0]] if rows else []
    if column and column not in names:
        column = next((name for name in names if name.lower() == column.lower()), column)
    if len(names) <= 1 and column in (None, *names):
        return [delimiter.join(row) for row in rows[1:]]  # commas that were never quoted
    if column not in names:
        raise UserError(f"{path} has the columns {names[:12]}; pick the text with --column NAME")
    at = names.index(column)
    return [row[at] for row in rows[1:] if len(row) > at and row[at]]
