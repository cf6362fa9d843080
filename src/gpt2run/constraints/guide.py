"""Holds one sequence to its constraints.

A pattern is a mask on each draw. A banned or copied word shows only once it is whole, so its tokens
are taken back, and its first token is ruled out at that place.
"""

import bisect
import re
from typing import TYPE_CHECKING, NamedTuple

from gpt2run.constraints.shown_text import ShownText
from gpt2run.engine.types import Constraints, FinishReason, Verdict, mask_bytes
from gpt2run.text.bans import UNIT, BanList
from gpt2run.text.corpus_index import CorpusIndex
from gpt2run.text.groups import group_spans

if TYPE_CHECKING:
    from gpt2run.constraints.pattern import Pattern

MOST_RULED_OUT = 32  # at one place, before the token before it is taken back too
# A sequence is given up once this many tokens, plus this many times its length, were taken back.
SPARE_TOKENS, SPARE_LENGTHS = 256, 4
_SENTENCE_END = re.compile(
    r"(?:(?<!\b[A-Z])(?<!\b[MD]r)(?<!\bM[rs]s)(?<!\bMs)(?<!\bSt)\.|[!?…。])[\"'”’)\]]*\s*\Z|\n\Z"  # noqa: RUF001
)


class Rules(NamedTuple):
    asked: Constraints
    token_bytes: list[bytes]
    end_ids: tuple[int, ...]  # if they end the text
    pattern: "Pattern | None"
    bans: BanList | None
    corpus: CorpusIndex | None
    max_tokens: int


class TextGuide:
    def __init__(self, rules: Rules, prompt_ids: list[int], opening: str) -> None:
        self._rules, self._asked = rules, rules.asked
        self._watches_words = bool(rules.bans or rules.asked.max_copied_words)
        self.steers = bool(
            rules.pattern or rules.bans or rules.corpus or rules.asked.no_repeat_ngram_size
        )
        self.certain = 0
        self._prompt = "".join(map(chr, prompt_ids)) if rules.asked.no_repeat_ngram_size else ""
        self._new = ""  # a character for each new token
        self._shown = ShownText(rules.asked, opening)
        self._matcher = rules.pattern.with_marker.deep_copy() if rules.pattern else None
        self._units: list[str] = []  # whole ones, folded
        self._starts: list[int] = []
        self._ends: list[int] = []
        self._ruled_out: dict[int, set[int]] = {}  # by place
        self._reopened: set[int] = set()
        self._mask: bytes | None = None
        self._spare = SPARE_TOKENS + SPARE_LENGTHS * rules.max_tokens

    def mask(self) -> bytes | None:
        barred = self._ruled_out.get(len(self._new), set()) | self._repeats()
        self._mask = None
        if barred or self._matcher:
            size = mask_bytes(len(self._rules.token_bytes))
            allowed = self._matcher.compute_bitmask() if self._matcher else b"\xff" * size
            bits = bytearray(allowed[:size].ljust(size, b"\0"))
            for token_id in barred:
                bits[token_id // 8] &= ~(1 << token_id % 8)
            self._mask = bytes(bits)
        return self._mask

    def accept(self, token_id: int, ending: FinishReason | None) -> Verdict:
        place, shown, matcher = len(self._new), self._shown, self._matcher
        if self._mask and not self._mask[token_id // 8] >> token_id % 8 & 1:  # nothing was allowed
            return self._leave_dead_end(place)
        self._new += chr(token_id)
        is_end = token_id in self._rules.end_ids
        shown.add(b"" if is_end else self._rules.token_bytes[token_id])
        if matcher and not is_end and not matcher.consume_token(token_id):
            return Verdict(self.certain, "content_filter")  # it has passed llguidance's limits
        if shown.stopped or (matcher and matcher.is_stopped()):
            ending = "stop"
        elif 0 < self._asked.sentence_from <= place + 1 and _SENTENCE_END.search(shown.text[-12:]):
            ending = ending or "length"
        if ending:
            shown.finish()
        fault = self._fault_in_words(bool(ending)) if self._watches_words else None
        if fault is None and ending:
            fault = self._fault_in_whole(ending)
        if fault is not None:
            first = min(max(shown.token_at(fault), self.certain), place)
            return self._take_back(place if first in self._reopened else first)
        self.certain = place + 1 if ending else max(self.certain, self._settled())
        return Verdict(place + 1, ending)

    def _repeats(self) -> set[int]:
        """The tokens that would repeat an n-gram, the prompt's included, as in transformers."""
        if not (size := self._asked.no_repeat_ngram_size):
            return set()
        tokens = self._prompt + self._new
        start = re.escape(tokens[len(tokens) - size + 1 :])
        found = re.findall(f"(?={start}(.))", tokens, re.DOTALL) if len(tokens) >= size else ()
        return set(map(ord, found))

    def _fault_in_words(self, ended: bool) -> int | None:
        """Where a banned phrase or a word too many starts. Any ending is a word's end."""
        text, bans, corpus = self._shown.text, self._rules.bans, self._rules.corpus
        for unit in UNIT.finditer(text, self._ends[-1] if self._ends else 0):
            is_word = unit[0].isalnum()
            if is_word and unit.end() == len(text) and not ended:
                break
            self._units.append(unit[0].casefold())
            self._starts.append(unit.start())
            self._ends.append(unit.end())
            if unit.end() <= len(self._shown.opening):
                continue
            if bans and (length := bans.ending(self._units)):
                return self._starts[-length]
            if is_word and corpus and (most := self._asked.max_copied_words):
                words = [self._units[at] for at in self._last_words(most + 1)]
                if len(words) > most and corpus.has_run(words):
                    return unit.start()
        return None

    def _fault_in_whole(self, ending: FinishReason) -> int | None:
        shown, pattern, corpus = self._shown, self._rules.pattern, self._rules.corpus
        if pattern and ending == "stop" and not pattern.matches(shown.new):
            return len(shown.text)  # a stop string came too soon
        if corpus and self._asked.max_copied_words and (last := self._last_words(1)):  # noqa: SIM102
            if corpus.has_row(shown.text) or corpus.has_row(shown.new):
                return self._starts[last[0]]
        if corpus and self._asked.novel and ending == "stop":
            spans = group_spans(self._asked.regex, shown.new) or {}
            for name, (start, end) in spans.items():
                if name in self._asked.novel and corpus.has_value(name, shown.new[start:end]):
                    return len(shown.opening) + max(0, start)
        return None

    def _last_words(self, count: int) -> list[int]:
        """Their places among the units."""
        places = (at for at in reversed(range(len(self._units))) if self._units[at][0].isalnum())
        return [at for at, _ in zip(places, range(count), strict=False)][::-1]

    def _settled(self) -> int:
        """The tokens before any that a later one could show to be at fault."""
        text, bans = self._shown.text, self._rules.bans
        if self._asked.novel:
            return 0
        held_from = len(text)
        if self._watches_words:
            unfinished = UNIT.search(text, self._ends[-1] if self._ends else 0)
            held = self._starts[1 - bans.longest :] if bans and bans.longest > 1 else []
            if self._asked.max_copied_words:
                held += [self._starts[at] for at in self._last_words(1)]
            held_from = min([unfinished.start() if unfinished else held_from, *held])
        return self._shown.token_at(held_from) if self.steers else len(self._new)

    def _leave_dead_end(self, place: int) -> Verdict:
        """A token that began a banned word may also begin an allowed one, so it gets another try.

        From then on, a fault that starts here takes back only the token that completed it.
        """
        if place in self._reopened or not self._ruled_out.pop(place, None):
            return self._take_back(place - 1)
        self._reopened.add(place)
        return Verdict(place)

    def _take_back(self, place: int) -> Verdict:
        """All from that place on, and the token there may not come again."""
        while place >= 0 and len(self._ruled_out.get(place, ())) >= MOST_RULED_OUT:
            place -= 1
        self._spare -= len(self._new) - place
        if place < self.certain or self._spare < 0:
            return Verdict(self.certain, "content_filter")
        self._ruled_out = {at: ids for at, ids in self._ruled_out.items() if at <= place}
        self._reopened = {at for at in self._reopened if at <= place}
        self._ruled_out.setdefault(place, set()).add(ord(self._new[place]))
        if self._matcher:
            fed = [token for token in self._new[place:] if ord(token) not in self._rules.end_ids]
            self._matcher.rollback(len(fed))
        self._new = self._new[:place]
        self._shown.keep(place)
        whole = bisect.bisect_left(self._ends, len(self._shown.text))
        del self._units[whole:], self._starts[whole:], self._ends[whole:]
        return Verdict(place)
