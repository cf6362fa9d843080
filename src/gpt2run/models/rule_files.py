"""The files in a model's folder that say what it may write, and that travel in its bundle."""

import os
from collections.abc import Mapping
from pathlib import Path

from gpt2run.errors import UserError
from gpt2run.text.corpus_index import LONGEST_RUN
from gpt2run.text.filenames import CORPUS_FILE, NAMED_BY, TEMPLATE_FILE
from gpt2run.text.template import Template
from gpt2run.text.template_file import bundled_template, files_of_template, named_files

# Windows hides the ending that a file has already, so people give it a second.
TEMPLATE_NAMES = (TEMPLATE_FILE, f"{TEMPLATE_FILE}.txt", f"{TEMPLATE_FILE}.toml")


def template_paths(folder: Path) -> list[Path]:
    """The folder's template, if it has one, and then any files that it names."""
    found = [folder / name for name in TEMPLATE_NAMES if os.path.lexists(folder / name)]
    if found[1:]:
        raise UserError(f"{found[0]} and {found[1]} are for the same model; remove one")
    named = named_files(_read(found[0])).values() if found else ()
    return found + [folder / os.path.expanduser(name) for name in named]


def read_rule_files(folder: Path) -> dict[str, bytes]:
    """Of a checkpoint's folder, by their names in a bundle."""
    paths = template_paths(folder)
    files = files_of_template(paths[0]) if paths else {}
    return files | ({CORPUS_FILE: index} if (index := read_index(folder)) else {})


def read_index(folder: Path) -> bytes:
    """The hashes of the model's training text, which are empty if the folder has none."""
    data = _read(path) if (path := folder / CORPUS_FILE).exists() else b""
    return data if _is_index(data) else b""  # nanoGPT's users give their token files such names


def bundled_rule_files(folder: Path, listed: Mapping[str, object]) -> dict[str, bytes]:
    names = (TEMPLATE_FILE, *NAMED_BY, CORPUS_FILE)
    return {name: _read(folder / name) for name in names if name in listed}


def template_among(files: Mapping[str, bytes], model: str) -> Template | None:
    return bundled_template(files, model) if TEMPLATE_FILE in files else None


def _is_index(data: bytes) -> bool:
    return len(data) % 8 == 0 and 1 <= int.from_bytes(data[:8], "little") <= LONGEST_RUN


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
