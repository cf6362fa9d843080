"""Reads the text to train on."""

import logging
import re
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gpt2run.console.wording import counted, excerpt
from gpt2run.errors import UserError
from gpt2run.host.decoding import NotText, decode_text
from gpt2run.host.folders import expand_home
from gpt2run.text.tokenizer import Tokenizer
from gpt2run.text.vocabulary import END_OF_TEXT
from gpt2run.training.table import read_table

log = logging.getLogger(__name__)

START_OF_TEXT = "<|startoftext|>"
_TABLES = (".csv", ".tsv", ".csv.txt")
_LITTER = ("thumbs.db", "desktop.ini")
_GARBLED = re.compile("â€.|ðŸ..|[ÃÂ][\xa0-\xbf]")  # as in Itâ€™s and cafÃ©


@dataclass(frozen=True)
class Corpus:
    texts: list[str]  # each row of a table, and each other file
    marked_up: str  # all of those, joined as gpt-2-simple joins them
    encoded: list[tuple[Path, list[int]]] = field(default_factory=list)  # each array of a .npz

    def token_ids(self, tokenizer: Tokenizer, n_vocab: int) -> list[int]:
        ids = list(tokenizer.encode(self.marked_up)) if self.marked_up else []
        for path, chunk in self.encoded:
            if wrong := [each for each in (min(chunk), max(chunk)) if not 0 <= each < n_vocab]:
                raise UserError(
                    f"{path} holds the token {wrong[0]}, and this model has {n_vocab:,} tokens. "
                    "It was encoded for another model; train on the text itself."
                )
            ids += chunk
        first = self.texts[0] if self.texts else tokenizer.decode(self.encoded[0][1][:200])
        count = counted(len(self.texts) + len(self.encoded), "text")
        log.info(
            "Read %s, %s. The first: %s", count, counted(len(ids), "token"), excerpt(first, 200)
        )
        return ids


def read_corpus(path: Path, column: str | None = None) -> Corpus:
    """A text file, a CSV file with a text a row, gpt-2-simple's .npz, or a folder of them."""
    path = expand_home(path)
    files = _files(path) if path.is_dir() else [path]
    texts, parts, encoded = [], [], []
    for file in files:
        if file.suffix.lower() == ".npz":
            encoded += [(file, chunk) for chunk in _read_encoded(file)]
        elif _is_table(file):
            table = read_table(file, _read_text(file), [column] if column else [])
            cells = [cell for cell in table.column(column) if cell.strip()] if table.rows else []
            if name := column or "".join(table.names):
                log.info("%s: the texts are below the header %s", file, excerpt(name))
            texts += cells
            parts.append("".join(f"{START_OF_TEXT}{cell}{END_OF_TEXT}\n" for cell in cells))
        elif (text := _read_text(file)).strip():
            texts.append(text)
            parts.append(text)
    if not texts and not encoded:
        raise UserError(f"{path} holds no text to train on")
    if column and not any(map(_is_table, files)):
        raise UserError(f"--column is for files whose names end in .csv, and {path} has none")
    return Corpus(texts, END_OF_TEXT.join(filter(None, parts)), encoded)


def _files(path: Path) -> list[Path]:
    return sorted(
        file
        for file in path.rglob("*")
        if file.is_file()
        and file.name.lower() not in _LITTER
        and not any(p.startswith((".", "__", "~$")) for p in file.relative_to(path).parts)
    )


def _is_table(path: Path) -> bool:
    return path.name.lower().endswith(_TABLES)


def _read_text(path: Path) -> str:
    try:
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except NotText as error:
        raise UserError(f"{path}: expected text, found {error}") from None
    _require_legible(path, text)
    return text


def _require_legible(path: Path, text: str) -> None:
    """A model would learn to write garbled accents and quotes. Any large scrape has a few."""
    garbled = _GARBLED.findall(text)
    if garbled and 2 * sum(map(len, garbled)) > len(text) - len(text.encode("ascii", "ignore")):
        line = text.count("\n", 0, text.index(garbled[0])) + 1
        raise UserError(
            f"{path}: its accents and quotes read as {excerpt(garbled[0])}, first on line {line}. "
            "A stray byte or a wrong conversion causes that; mend it, and save it as UTF-8 text."
        )


def _read_encoded(path: Path) -> list[list[int]]:
    """What gpt-2-simple's `encode_dataset` writes: an array of ids for each stretch of text."""
    expected = f"{path}: expected the token ids that gpt-2-simple's encode_dataset saves"
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            arrays = [np.asarray(archive[name]) for name in archive.files]
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise UserError(f"{expected}, found a damaged file or another kind") from None
    for array in arrays:
        if array.size and (array.ndim != 1 or array.dtype.kind not in "iu"):
            raise UserError(f"{expected}, found {array.dtype} in the shape {array.shape}")
    return [array.tolist() for array in arrays if array.size]
