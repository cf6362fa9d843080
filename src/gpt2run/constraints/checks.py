"""Checks a growing text for banned words, for copying and against its pattern."""

import bisect
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from gpt2run.constraints.types import Spans
from gpt2run.engine.types import FinishReason
from gpt2run.text.bans import BanList, find_units, fold, unescaped
from gpt2run.text.corpus_index import SIGN, SIGNS_A_WORD, UNSPACED, WORD, CorpusIndex

LONGEST_ESCAPE = len(r"\ud83d\ude00")
OPENING_CHARACTERS = 4000  # A check looks back at this much of the text before the new one.


class Check(Protocol):
    def fault(self, text: str, ending: FinishReason | None) -> int | None:
        """Where what breaks the rule starts. Each call has the last one's text, and more."""

    def certain(self, text: str, length: int) -> int:
        """How much of that length no later text can fault, and the text could safely end with."""

    def keep(self, length: int) -> None:
        """The text was cut back to this length."""


class _Units:
    """The whole units of a growing text, and the last ones of its opening."""

    def __init__(
        self,
        find: Callable[[str, int], Iterator[re.Match[str]]],
        fold: Callable[[str], str],
        opening: str,
        reach: int,
    ) -> None:
        self._find, self._fold, self._reach = find, fold, reach
        self._opening = re.sub(r"\s+", " ", opening[-OPENING_CHARACTERS:])[-64 * reach :]
        self.units: list[str] = []
        self.starts: list[int] = []
        self._ends: list[int] = []
        self._open_from = 0  # A unit that may still grow starts here.

    def advance(self, text: str, ended: bool) -> Iterator[list[str]]:
        """For each unit that has become whole, the run of units that ends with it."""
        self._open_from = len(text)
        for found in self._find(text, self._ends[-1] if self._ends else 0):
            if found.end() == len(text) and not ended:
                self._open_from = found.start()
                return
            self.units.append(self._fold(found[0]))
            self.starts.append(found.start())
            self._ends.append(found.end())
            yield self.units[-self._reach :]
            # A reader may see the new text alone, or after its opening.
            if self._opening and len(self.units) <= self._reach:
                joined = self._opening + text[: found.end()]
                yield [self._fold(each[0]) for each in self._find(joined, 0)][-self._reach :]

    def start_of_last(self, count: int) -> int:
        return self.starts[-count] if count <= len(self.starts) else 0

    def boundary(self, length: int) -> int:
        """That length, or less if it would cut a unit in two."""
        length = min(length, self._open_from)
        at = bisect.bisect(self._ends, length)
        return min([length, *self.starts[at : at + 1]])

    def keep(self, length: int) -> None:
        whole = bisect.bisect_left(self._ends, length)
        del self.units[whole:], self.starts[whole:], self._ends[whole:]


class Bans:
    def __init__(self, bans: BanList, opening: str) -> None:
        self._bans, self._opening = bans, opening[-256:]
        self._plain = _Units(find_units, fold, opening, bans.longest)
        self._decoded = _Units(find_units, fold, opening, bans.longest)  # It reads JSON's escapes.
        self._checked = 0

    def fault(self, text: str, ending: FinishReason | None) -> int | None:
        for blank in self._bans.blanks:
            start = max(0, len(self._opening) + self._checked + 1 - len(blank))
            if (at := (self._opening + text).find(blank, start)) >= 0:
                return at + len(blank) - 1 - len(self._opening)
        self._checked = len(text)
        readings = [(self._plain, text)]
        if "\\" in text:
            readings.append((self._decoded, unescaped(text)))
        for units, reading in readings:
            for run in units.advance(reading, bool(ending)):
                if length := self._bans.ending(run):
                    return units.start_of_last(length)
        return None

    def certain(self, text: str, length: int) -> int:
        for each in (self._plain, self._decoded) if "\\" in text else (self._plain,):
            recent = range(max(0, len(each.units) + 1 - self._bans.longest), len(each.units))
            openers = [each.starts[at] for at in recent if self._bans.may_begin(each.units[at])]
            length = each.boundary(min([length, *openers]))
        return length

    def keep(self, length: int) -> None:
        self._checked = min(self._checked, length)
        self._plain.keep(length)
        self._decoded.keep(length - LONGEST_ESCAPE)  # An escape may be open again.


class Copying:
    """No run of more than `most_words` words comes from the training text, and no whole row."""

    def __init__(self, corpus: CorpusIndex, most_words: int, opening: str) -> None:
        self._corpus, self._most, self._opening = corpus, most_words, opening[-OPENING_CHARACTERS:]
        self._words = _Units(WORD.finditer, str.casefold, opening, most_words + 1)
        self._signs = _Units(
            re.compile(SIGN).finditer, str.casefold, opening, SIGNS_A_WORD * most_words + 1
        )

    def fault(self, text: str, ending: FinishReason | None) -> int | None:
        for run in self._words.advance(text, bool(ending)):
            if len(run) > self._most and self._corpus.has_run(run):
                return self._words.start_of_last(1)
        for run in () if text.isascii() else self._signs.advance(text, bool(ending)):
            is_long = len(run) > SIGNS_A_WORD * self._most
            if is_long and re.match(UNSPACED, run[-1]) and self._corpus.has_signs(run):
                return self._signs.start_of_last(1)
        return self._words.start_of_last(1) if ending and self._is_row(text) else None

    def certain(self, text: str, length: int) -> int:
        length = self._words.boundary(min(length, self._words.start_of_last(1)))
        return max(0, length - 1) if length and self._is_row(text[:length]) else length

    def keep(self, length: int) -> None:
        self._words.keep(length)
        self._signs.keep(length)

    def _is_row(self, text: str) -> bool:
        is_row = self._corpus.has_row
        return bool(WORD.search(text)) and (is_row(text) or is_row(self._opening + text))


class Novelty:
    """No training row has the value of one of these groups. Each is checked as it closes."""

    def __init__(
        self,
        corpus: CorpusIndex,
        names: Sequence[str],
        readings: Callable[[str, FinishReason | None], list[Spans]],
    ) -> None:
        self._corpus, self._names, self._readings = corpus, names, readings

    def fault(self, text: str, ending: FinishReason | None) -> int | None:
        if not (readings := self._readings(text, ending)):
            return len(text) if ending else None  # What cannot be checked is not shown.
        for spans in readings:
            for name in self._names:
                start, end = span = spans.get(name, (0, 0))
                closed = end < len(text) and all(each.get(name) == span for each in readings)
                if end > start and (ending or closed):  # noqa: SIM102
                    if self._corpus.has_value(name, text[max(0, start) : end]):
                        return max(0, start)
        return None

    def certain(self, text: str, length: int) -> int:
        """A later word can move the groups, so nothing is certain until the text has ended."""
        return 0

    def keep(self, length: int) -> None:
        """It reads the whole text each time."""
