"""A file of items that only grows, by one whole item at a time."""

import codecs
import contextlib
import fcntl
import logging
import os
from pathlib import Path
from typing import BinaryIO

from gpt2run.errors import UserError
from gpt2run.host.decoding import NotText
from gpt2run.text.items.formats import BYTE_ORDER_MARK, Contents, Format, Row

log = logging.getLogger(__name__)


class ItemFile:
    """Opening one locks it, reads its `rows`, and makes its end ready for another."""

    def __init__(self, path: Path, format: Format) -> None:
        self._path, self._format = path, format
        self._open = contextlib.ExitStack()
        try:
            self._file = self._locked(path)
            self.rows = self._take_up()
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise self._unwritable(error) from None
            if isinstance(error, ValueError):
                raise UserError(f"cannot add to {path}: {error}. Choose another --out.") from None
            raise

    def add(self, row: Row) -> None:
        try:
            self._append(self._format.spell(row).encode())
        except OSError as error:
            raise self._unwritable(error) from None

    def close(self) -> None:
        self._open.close()

    def _unwritable(self, error: OSError) -> UserError:
        return UserError(f"cannot write {self._path}: {error.strerror or error}")

    def _locked(self, path: Path) -> BinaryIO:
        file = self._open.enter_context(path.open("a+b", buffering=0))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another run is writing to {path}") from None
        except OSError:  # some file systems have no locks
            pass
        return file

    def _take_up(self) -> list[Row]:
        self._file.seek(0)
        if codecs.BOM_UTF8.startswith(data := self._file.read()):
            data = b""
        contents = self._read(data)
        if torn := contents.torn.encode(errors="surrogateescape"):
            aside = self._path.with_name(self._path.name + ".torn")
            with aside.open("ab") as file:
                file.write(torn + b"\n")
            data = data.removesuffix(torn)
            self._file.truncate(len(data))
            log.warning("%s ended with part of an item, which is now in %s", self._path, aside)
        if not data.removeprefix(codecs.BOM_UTF8):
            self._file.truncate(0)
            self._append(self._format.header.encode())
        elif not data.endswith(b"\n"):
            self._append(b"\n")
        return contents.rows

    def _read(self, data: bytes) -> Contents:
        """It must be UTF-8, as new items are. Only a torn item may end within a character."""
        try:
            text = data.decode()
        except UnicodeDecodeError as error:
            if error.reason == "unexpected end of data":
                contents = self._format.read(data.decode("utf-8-sig", "surrogateescape"))
                if contents.torn:
                    return contents
            found = NotText("bytes that are not UTF-8", data[: error.start].decode())
            raise UserError(f"cannot add to {self._path}: expected text, found {found}") from None
        return self._format.read(text.removeprefix(BYTE_ORDER_MARK))

    def _append(self, data: bytes) -> None:
        """All of it or none, even if the disk fills or the run is interrupted."""
        size = self._file.seek(0, os.SEEK_END)
        try:
            while data:
                data = data[self._file.write(data) :]
        except BaseException:
            self._file.truncate(size)
            raise
