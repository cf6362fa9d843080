"""The values of a pattern's named groups, found by RE2 in time that is linear in the text."""

import functools
import re
from typing import Any

import re2

from gpt2run.constraints.types import Spans
from gpt2run.errors import UserError
from gpt2run.text.regex_syntax import group_names, has_set_operation, is_blind_to_case, prefix_form

MOST_BYTES = 6 * 2**20  # RE2 refuses an expression that needs more.


class Groups:
    """RE2 spells a class such as `\\w` out anew for each repeat, in thousands of instructions.

    So one character stands in for all the others beyond ASCII that the pattern treats alike, and
    such a class lists only ASCII and the stand-ins.
    """

    def __init__(self, parts: list[str], partial: bool) -> None:
        """`partial` readies it for texts that are not whole yet."""
        if has_set_operation(parts):
            raise UserError("with named groups, a class may hold no [, &&, -- or ~~ unescaped")
        names = [name for part in parts for name in group_names(part)]
        if len(set(names)) < len(names):  # RE2 would read only the first.
            raise UserError("two of its groups have the same name")
        self._parts, self._stand_ins = parts, dict[tuple[object, ...], str]()
        ignores_case = any(re.match(r"\(\?[^P<]*i", part) for part in parts)
        large = {part for part in parts if re.search(r"\\[pP]", part)}
        self._large = set(filter(is_blind_to_case, large)) if ignores_case else large
        classes = {part for part in parts if part[0] in "[\\"} if self._large else ()
        self._classes = {part: _compile(part) for part in classes}
        # Under `(?i)`, the other parts tell more characters apart.
        others = {p for p in parts if p[0] not in "()|*+?{." and p not in self._large}
        self._folded = [_compile(f"(?i){p}") for p in others if ignores_case and self._large]
        self._stand_in = functools.lru_cache(4096)(self._find_stand_in)
        self._compiled = functools.lru_cache(4)(self._compile_for)
        self._compiled("", False)
        if partial:
            self._compiled("", True)

    def read(self, text: str, is_whole: bool) -> list[Spans]:
        """An unfinished text can be read in two ways: with greedy groups, or with lazy ones."""
        if self._large and not text.isascii():
            text = "".join(c if c.isascii() else self._stand_in(c) for c in text)
        found = []
        for compiled in self._compiled("".join(self._stand_ins.values()), not is_whole):
            if match := compiled.fullmatch(text):
                places = compiled.groupindex  # RE2 lists the names in the alphabet's order.
                found.append({n: match.span(places[n]) for n in sorted(places, key=places.get)})
        return found

    def _find_stand_in(self, character: str) -> str:
        kind = [bool(each.fullmatch(character)) for each in self._classes.values()]
        kind += (bool(each.fullmatch(character)) for each in self._folded)
        literal = character if character in self._parts else ""
        return self._stand_ins.setdefault((literal, *kind), character)

    def _compile_for(self, stand_ins: str, partial: bool) -> list[Any]:
        def listed(part: str) -> str:
            members = filter(self._classes[part].fullmatch, [*map(chr, range(128)), *stand_ins])
            return "[" + "".join(rf"\x{{{ord(c):x}}}" for c in members) + r"\x{10ffff}]"

        short = {part: listed(part) for part in self._large}
        parts = [short.get(part, part) for part in self._parts]
        if not partial:
            return [_compile("".join(parts))]
        return [_compile(flags + prefix_form(parts)) for flags in ("", "(?U)")]


def _compile(pattern: str) -> Any:
    options = re2.Options()
    options.log_errors, options.max_mem = False, MOST_BYTES
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace")[:200]
        raise UserError(f"its named groups cannot be read: {cause}") from None
    finally:
        re2.purge()  # The module would keep 128 expressions of any size.
