"""How items are spelt in CSV, JSON Lines and text, and read back from a file that holds some."""

import csv
import io
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from gpt2run.console.wording import excerpt
from gpt2run.errors import UserError
from gpt2run.text.template import Template

Row = dict[str, str]

TEXT = "text"
WHOLE_ITEM = "*"  # in place of a column, for all of them
SEPARATOR = "=" * 20
BYTE_ORDER_MARK = "\ufeff"
_FORMULA = re.compile(r"'*(?:[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_SURROGATE = re.compile("[\ud800-\udfff]")
_NUMBER = re.compile(r"-\d+(\.\d+)?")


class Contents(NamedTuple):
    rows: list[Row]
    torn: str = ""  # the end of the text, if it is only part of an item
    lines: Sequence[int] = ()  # Each row starts on one of these.


class Format(Protocol):
    columns: Sequence[str]
    header: str  # what a new file starts with

    def read(self, text: str) -> Contents:
        """Raises `ValueError` if items cannot be added to this text. Call it before `spell`."""

    def spell(self, row: Row) -> str: ...


class Csv:
    """It follows the columns and the delimiter of the file, which a spreadsheet may have changed.

    Every cell is quoted, so that a torn row can be told from one that only lacks a line end.
    """

    def __init__(self, columns: Sequence[str], optional: Sequence[str] = ()) -> None:
        self.columns, self._optional = columns, optional
        # Without the mark, Excel takes UTF-8 for the system's own encoding.
        self.header = f"{BYTE_ORDER_MARK}{','.join(columns)}\r\n"
        self._order, self._delimiter = list(columns), ","

    def read(self, text: str) -> Contents:
        if self.header[1:-2] != text and self.header[1:-2].startswith(text):
            return Contents([], text)
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))
        lines = io.StringIO(text, newline="").readlines()
        self._follow_header(lines[0])
        reader = csv.reader(lines[1:], delimiter=self._delimiter, strict=True)
        rows, starts, whole_lines = [], [], 1
        try:
            for cells in reader:
                if self._is_torn(cells, lines[reader.line_num]):
                    break
                start, whole_lines = whole_lines + 1, 1 + reader.line_num
                if any(cells[len(self._order) :]):
                    raise ValueError(f"line {start} has more cells than the first line has names")
                if "".join(cells).strip():
                    starts.append(start)
                    rows.append(dict(zip(self._order, map(_unguarded, cells), strict=False)))
        except csv.Error as error:
            if "end of data" not in str(error):
                raise ValueError(f"line {whole_lines + 1} is not CSV: {error}") from None
        torn = "".join(lines[whole_lines:])
        if torn and not self._could_be_ours(torn, lines[whole_lines - 1]):
            raise ValueError(f"line {whole_lines + 1} has a quote that is not closed")
        return Contents(rows, torn, starts)

    def spell(self, row: Row) -> str:
        line = io.StringIO()
        writer = csv.writer(line, delimiter=self._delimiter, quoting=csv.QUOTE_ALL)
        writer.writerow(_guarded(row.get(name, "")) for name in self._order)
        return line.getvalue()

    def _follow_header(self, line: str) -> None:
        known = [*self._optional, *self.columns]
        ours = {name.casefold(): name for name in known} | {name: name for name in known}
        for delimiter in ",;\t":
            names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter))]
            order = [ours.get(name) or ours.get(name.casefold(), "") for name in names]
            if set(self.columns) <= set(order):
                self._order, self._delimiter = order, delimiter
                return
        raise ValueError(
            f"its first line should name the columns {', '.join(self.columns)}; "
            f"found {excerpt(line.strip())}"
        )

    def _could_be_ours(self, torn: str, line_before: str) -> bool:
        """Our rows begin with a quote and end with CR LF, and a cell's line break is LF alone."""
        is_one_row = "\r" not in torn and ("\n" not in torn or line_before.endswith("\r\n"))
        return torn.startswith('"') and is_one_row

    def _is_torn(self, cells: list[str], last_line: str) -> bool:
        if last_line.endswith(("\n", "\r")):
            return False
        is_short = len(cells) < len(self._order) and last_line.endswith('"')
        return is_short or last_line.endswith('"' + self._delimiter)


def _guarded(cell: str) -> str:
    """A spreadsheet takes a cell that starts with an apostrophe for text."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def _unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


class JsonLines:
    header = ""

    def __init__(self, columns: Sequence[str], optional: Sequence[str] = ()) -> None:
        self.columns, self._names = columns, [*optional, *columns]

    def read(self, text: str) -> Contents:
        rows: list[Row] = []
        starts: list[int] = []
        lines = text.split("\n")
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                value = json.loads(line)
            except ValueError:
                if number == len(lines) and line.startswith("{"):
                    return Contents(rows, line, starts)
                value = None
            if not isinstance(value, dict) or not value.keys() >= set(self.columns):
                raise ValueError(
                    f"line {number} should be a JSON object with the keys "
                    f"{', '.join(self.columns)}; found {excerpt(line)}"
                )
            cells = {name: value[name] for name in self._names if name in value}
            rows.append({name: "" if cell is None else str(cell) for name, cell in cells.items()})
            if any(map(_SURROGATE.search, rows[-1].values())):
                raise ValueError(f"line {number} has half a surrogate pair")
            starts.append(number)
        return Contents(rows, "", starts)

    def spell(self, row: Row) -> str:
        return json.dumps(row, ensure_ascii=False) + "\n"


class Text:
    """Each item's text, and then a line of equals signs, since an item may have several lines."""

    header = ""
    columns: Sequence[str] = (TEXT,)
    _SEPARATOR_LINE = re.compile(rf"^{SEPARATOR}\r?$\n?", re.MULTILINE)

    def __init__(self, *_: Sequence[str]) -> None:
        """Whatever the columns are, it holds only the text."""

    def read(self, text: str) -> Contents:
        *items, rest = self._SEPARATOR_LINE.split(text)
        if rest.strip() and not items:
            raise ValueError(f"it holds text, but no item that ends with a line of {SEPARATOR}")
        rows = [{TEXT: item.strip()} for item in items if item.strip()]
        starts = itertools.accumulate((item.count("\n") + 1 for item in items), initial=1)
        lines = [start for start, item in zip(starts, items, strict=False) if item.strip()]
        return Contents(rows, rest if rest.strip() else "", lines)

    def spell(self, row: Row) -> str:
        text = self._SEPARATOR_LINE.sub(lambda line: f" {line[0]}", row[TEXT])
        return f"{text}\n{SEPARATOR}\n"


FORMATS: dict[str, type[Csv | JsonLines | Text]] = {
    ".csv": Csv,
    ".jsonl": JsonLines,
    ".ndjson": JsonLines,
    ".txt": Text,
}


def format_of(path: Path | None, columns: Sequence[str] = ()) -> Format:
    """By the file's suffix. Standard output, which is None, takes text."""
    if kind := FORMATS.get(path.suffix.lower() if path else ".txt"):
        return kind(columns)
    raise UserError(f"--out: the name should end with .csv, .jsonl or .txt; got {path}")


def written_columns(template: Template, groups: list[str]) -> list[str]:
    """Those that the model fills."""
    return groups or [f"generated_{TEXT}" if TEXT in template.fields else TEXT]
