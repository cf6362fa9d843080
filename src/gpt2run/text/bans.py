"""Finds banned words and phrases: whole words, in any letter case, with `*` for any letters."""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from gpt2run.console.wording import excerpt

# Text is compared in units: a word, or any one sign that is neither a letter nor a space.
UNIT = re.compile(r"[^\W_]+|\S")
_ENTRY_UNIT = re.compile(r"(?:[^\W_]|\*)+|\S")
MOST_UNITS = 16
_CURLY_APOSTROPHE = "\u2019"


class BanList:
    def __init__(self, entries: Sequence[str]) -> None:
        self.longest = 0  # in units
        self._by_last: defaultdict[str, list[list[str]]] = defaultdict(list)
        for entry in filter(str.strip, entries):
            units = _ENTRY_UNIT.findall(entry)
            if len(units) > MOST_UNITS or not "".join(units).strip("*"):
                raise ValueError(
                    f"a banned phrase has 1 to {MOST_UNITS} words and signs, and not only *; "
                    f"got {excerpt(entry)}"
                )
            for spelling in _spellings(entry):
                units = [unit.casefold() for unit in _ENTRY_UNIT.findall(spelling)]
                self.longest = max(self.longest, len(units))
                self._by_last[units[-1]].append(units)
        # Each last word with a `*`, after the longest part that a word must hold to match it.
        self._wild = [(max(u.split("*"), key=len), u) for u in self._by_last if "*" in u]

    def ending(self, units: Sequence[str]) -> int:
        """The length of the longest banned phrase that these folded units end with, or 0."""
        last, longest = units[-1], 0
        wild = (pattern for part, pattern in self._wild if part in last)
        for key in (last, *wild):
            for phrase in self._by_last.get(key, ()):
                if longest < len(phrase) <= len(units) and all(
                    map(_matches, phrase, units[-len(phrase) :])
                ):
                    longest = len(phrase)
        return longest

    def first_in(self, text: str) -> int | None:
        """Where the first banned phrase starts."""
        units, starts = [], []
        for unit in UNIT.finditer(text):
            units.append(unit[0].casefold())
            starts.append(unit.start())
            if length := self.ending(units):
                return starts[-length]
        return None


@functools.lru_cache(16)
def ban_list(entries: tuple[str, ...]) -> BanList:
    return BanList(entries)


def _spellings(entry: str) -> set[str]:
    """Editors curl apostrophes and store accents apart from their letters, and models need not."""
    straight = unicodedata.normalize("NFC", entry).replace(_CURLY_APOSTROPHE, "'")
    return {entry, straight, straight.replace("'", _CURLY_APOSTROPHE)}


def _matches(pattern: str, unit: str) -> bool:
    """Without backtracking, since a request may bring the pattern."""
    if "*" not in pattern or not unit[0].isalnum():
        return pattern == unit
    first, *middle, last = pattern.split("*")
    at = len(first) if unit.startswith(first) else -1
    for part in middle:
        at = found + len(part) if at >= 0 and (found := unit.find(part, at)) >= 0 else -1
    return at >= 0 and unit.endswith(last) and at + len(last) <= len(unit)
