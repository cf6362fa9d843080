"""Reads a model's files as people really save them, and says what a wrong one is."""

import codecs
import json
from pathlib import Path
from typing import Any

from gpt2run.console.wording import excerpt, size_text
from gpt2run.errors import UserError
from gpt2run.host.decoding import NotText, decode_text

LARGEST_TEXT_BYTES = 64 * 2**20


def read_text(path: Path, expected: str) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_TEXT_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path}: expected {expected}, but: {error.strerror}") from None
    if len(data) > LARGEST_TEXT_BYTES or _impostor(data):
        raise broken(path, expected)
    try:
        return decode_text(data)
    except NotText as error:
        raise broken(path, expected, str(error)) from None


def read_json(path: Path, expected: str) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path, expected))
    except (ValueError, RecursionError) as error:
        raise broken(path, expected, f"JSON that is cut off or broken ({error})") from None
    if not isinstance(value, dict):
        raise broken(path, expected, excerpt(value))
    return value


def broken(path: Path, expected: str, found: str | None = None) -> UserError:
    """The error for a file that is not what its name says."""
    try:
        with path.open("rb") as file:
            start = file.read(512)
        size = size_text(path.stat().st_size)
        found = _impostor(start) or found or f"{size} starting {excerpt(start, 40)}"
    except OSError as error:
        found = f"nothing readable ({error.strerror})"
    return UserError(f"{path}: expected {expected}, found {found}")


def _impostor(data: bytes) -> str | None:
    start = data[:512].removeprefix(codecs.BOM_UTF8).lstrip().lower()
    if not data:
        return "an empty file; copy or download it again"
    if start.startswith(b"version https://git-lfs"):
        return "a Git LFS stub; run `git lfs pull` in that repository"
    if start.startswith((b"<!doctype", b"<html", b"<?xml", b"<error", b"<head")):
        return "a web page, probably an error page saved by a failed download; download it again"
    return None
