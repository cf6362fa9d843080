"""Finds banned words and phrases, in any letter case and any script.

Text is compared in units: a word, a sign, or one character of a script that is written without
spaces. So an entry matches whole words where there are any, and anywhere where there are none.
"""

import functools
import itertools
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from gpt2run.console.wording import excerpt
from gpt2run.host.turns import in_turns

MOST_CHARACTERS, MOST_STARS = 256, 8  # These limit one entry.
_KEY_LENGTH = 5
_TURN_UNITS = 2048
# Korean has spaces, but writes a word's particles on to it.
_UNSPACED = ("Han", "Hiragana", "Katakana", "Hangul", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
_JSON_ESCAPE = re.compile(
    r"(?P<unfinished>\\ud[89ab]\w\w\Z|(?:\\ud[89ab]\w\w)?\\(?:u[0-9a-f]{0,3})?\Z)"
    r"|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|\\u[0-9a-f]{4}|\\(?-i:[\"\\/bfnrt])",
    re.IGNORECASE,
)
_INVISIBLE = "\u200b"


@functools.cache
def _units(also_in_words: str = "") -> Any:
    import regex  # Most servers have no bans, and start sooner without it.

    unspaced = "".join(rf"\p{{{script}}}" for script in _UNSPACED) + "\u30fc\uff70"
    letter = rf"[[\p{{L}}\p{{N}}{also_in_words}]--[{unspaced}\p{{DI}}\u02bc]]"
    mark = rf"[\p{{M}}--[{unspaced}]]"
    return regex.compile(rf"(?V1){letter}[{letter}{mark}\p{{DI}}]*|[^\s\p{{DI}}]")


@functools.cache
def _invisible() -> Any:
    import regex

    return regex.compile(r"\p{DI}")


def find_units(text: str, start: int = 0) -> Iterator[re.Match[str]]:
    found: Iterator[re.Match[str]] = _units().finditer(text, start)
    return found


def fold(unit: str) -> str:
    """Turkish pairs its dotted and dotless i otherwise than English, so they all count as one."""
    if unit.isascii():
        return unit.lower()
    visible = _invisible().sub("", unit)
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", visible).casefold())
    folded = folded.replace("i\u0307", "i").replace("\u0131", "i")
    return "'" if folded in ("\u2018", "\u2019", "\u02bc") else folded


def unescaped(text: str) -> str:
    """The text as a reader of JSON gets it. Invisible padding keeps each character in its place."""

    def meaning(escape: re.Match[str]) -> str:
        meant = "" if escape["unfinished"] else json.loads(f'"{escape[0].lower()}"')
        return str(meant).ljust(len(escape[0]), _INVISIBLE)

    return _JSON_ESCAPE.sub(meaning, text)


class BanList:
    """Raises `ValueError` for an entry that it could not enforce. `*` stands for any letters."""

    def __init__(self, entries: Sequence[str]) -> None:
        self.blanks = [entry for entry in entries if entry and not _units().search(entry)]
        self.longest = 1  # It is counted in units.
        self._phrases: set[tuple[str, ...]] = set()
        self._lengths: defaultdict[str, set[int]] = defaultdict(set)  # They go by the last unit.
        # Phrases with a `*` go by a few letters that their last unit must hold.
        self._wild: defaultdict[str, list[list[list[str]]]] = defaultdict(list)
        self._key_lengths: set[int] = set()
        self._openers: set[str] = set()
        for entry in set(entries) - {"", *self.blanks}:
            if len(entry) > MOST_CHARACTERS:
                raise ValueError(f"{excerpt(entry)} has over {MOST_CHARACTERS} characters")
            for spelling in {unicodedata.normalize(form, entry) for form in ("NFC", "NFD")}:
                self._add(spelling)

    def _add(self, entry: str) -> None:
        entry = entry.replace("\uff0a", "*").replace("\ufe61", "*")  # These fold to a star.
        is_literal = not entry.replace("*", "").strip()
        units = list("".join(entry.split())) if is_literal else _entry_units(entry)
        if not (units and all(units)):
            raise ValueError(f"{excerpt(entry)} holds nothing that can be matched")
        self.longest = max(self.longest, len(units))
        if is_literal or "*" not in "".join(units):
            self._phrases.add(tuple(units))
            self._lengths[units[-1]].add(len(units))
        else:
            key = max(units[-1].split("*"), key=len)[-_KEY_LENGTH:]
            self._key_lengths.add(len(key))
            self._wild[key].append([unit.split("*") for unit in units])
        if len(units) > 1:
            self._openers.add("*" if "*" in units[0] and not is_literal else units[0])

    def may_begin(self, unit: str) -> bool:
        """Whether later units could make this folded one the start of a banned phrase."""
        return unit in self._openers or "*" in self._openers

    def ending(self, units: Sequence[str]) -> int:
        """The length of a banned phrase that these folded units end with, or 0."""
        last = units[-1]
        for length in sorted(self._lengths.get(last, ()), reverse=True):
            if length <= len(units) and tuple(units[-length:]) in self._phrases:
                return length
        for key in self._keys_in(last):
            for phrase in self._wild[key]:
                if len(phrase) <= len(units) and all(map(_fits, phrase[::-1], reversed(units))):
                    return len(phrase)
        return 0

    def occurs_in(self, text: str) -> bool:
        if any(blank in text for blank in self.blanks):
            return True
        readings = {text, unescaped(text)} if "\\" in text else {text}
        return any(map(self._ends_anywhere, readings))

    def _ends_anywhere(self, text: str) -> bool:
        """A long text is read in turns. Each keeps enough of the last for a phrase to span both."""
        found = (match[0] for match in find_units(text))
        turns = iter(lambda: list(itertools.islice(found, _TURN_UNITS)), [])
        folded: dict[str, str] = {}
        suspects: set[str] = set()
        units: list[str] = []
        for turn in in_turns(turns, lambda each: sum(map(len, each))):
            new = {unit: fold(unit) for unit in set(turn) if unit not in folded}
            folded |= new
            suspects |= {u for u in new.values() if u in self._lengths or self._keys_in(u)}
            units = units[-self.longest :] + [folded[unit] for unit in turn]
            ends = (at + 1 for at in range(-len(turn), 0) if units[at] in suspects)
            tails = {tuple(units[end - self.longest : end or None]) for end in ends}
            if any(map(self.ending, tails)):
                return True
        return False

    def _keys_in(self, unit: str) -> list[str]:
        parts = (unit[at : at + n] for n in self._key_lengths for at in range(len(unit) - n + 1))
        return list(dict.fromkeys(filter(self._wild.__contains__, parts)))


def _entry_units(entry: str) -> list[str]:
    """A `*` at an end, next to what is not a word, adds nothing: those match anywhere as it is."""
    if len(re.findall(r"\*+", entry)) > MOST_STARS:
        raise ValueError(f"{excerpt(entry)} has over {MOST_STARS} wildcards")
    entry, units = re.sub(r"\*+", "*", entry.strip()), []
    for found in _units("*").finditer(entry):
        before, after = entry[: found.start()][-1:], entry[found.end() :][:1]
        if found[0] != "*" or not (before + after).strip():
            units.append(fold(found[0]))
        elif before and after:
            raise ValueError(f"in {excerpt(entry)}, the * is in no word; list each spelling")
    return units


def _fits(parts: list[str], unit: str) -> bool:
    """Whether it is these parts with any letters between them. It never backtracks."""
    if len(parts) == 1:
        return parts[0] == unit
    if not (unit.startswith(parts[0]) and unit.endswith(parts[-1])):
        return False
    at = len(parts[0])
    for part in parts[1:-1]:
        if (at := unit.find(part, at)) < 0:
            return False
        at += len(part)
    return at + len(parts[-1]) <= len(unit)
