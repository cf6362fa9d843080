"""Rewrites a regular expression so that llguidance and RE2, which both run it, read it alike."""

import re

_ESCAPE = r"\\[pPxuU]\{[^}]*\}|\\[pP].|\\x..|\\u.{4}|\\U.{8}|\\."
_PART = re.compile(rf"{_ESCAPE}|\(\?P?<[^>=!]*>|\(\?[\w-]*[:)]|\{{[\d, ]*\}}|.", re.DOTALL)
_CLASS_PART = re.compile(rf"{_ESCAPE}|\[:\^?\w+:\]|\[\^?\]?|&&|--|~~|.", re.DOTALL)
# The engines disagree on what these classes hold, so they are spelt out.
_CLASSES = {
    r"\d": "0-9",
    r"\D": r"\x00-\x2f\x3a-\x{10ffff}",
    r"\w": r"\pL\pM\p{Nd}\p{Nl}\p{Pc}",
    r"\W": r"\p{No}\p{Pd}\p{Ps}\p{Pe}\p{Pi}\p{Pf}\p{Po}\pS\pZ\p{Cc}\p{Cf}\p{Co}",
    r"\s": r"\t-\r\x85\pZ",
    r"\S": r"\x00-\x08\x0e-\x1f\x21-\x84\x86-\x9f\xa1-\x{167f}\x{1681}-\x{1fff}\x{200b}-\x{2027}"
    r"\x{202a}-\x{202e}\x{2030}-\x{205e}\x{2060}-\x{2fff}\x{3001}-\x{10ffff}",
}


def group_names(pattern: str) -> list[str]:
    return [found[1] for part in _parts(pattern) if (found := re.match(r"\(\?P?<(.*)>", part))]


def plain_form(pattern: str) -> list[str]:
    """Its parts, without the anchors at its ends: the whole text must match in any case."""
    parts = _without_anchors(_parts(pattern), ("^", r"\A"), forwards=True)
    return _without_anchors(parts[::-1], ("$", r"\z", r"\Z"), forwards=False)[::-1]


def prefix_form(parts: list[str]) -> str:
    """An expression for every start of a text that matches, with the same groups."""
    return "".join(part if part[0] in "()|*+?{" else rf"(?:{part}|\z)" for part in parts)


def has_set_operation(parts: list[str]) -> bool:
    """RE2 would take a class within a class, or `&&`, for plain characters."""
    inner = (each for part in parts if part[0] == "[" for each in _CLASS_PART.findall(part)[1:])
    return any(re.fullmatch(r"&&|--|~~|\[\^?\]?", each) for each in inner)


def is_blind_to_case(part: str) -> bool:
    """Whether it is a class of `\\w`, with at most spaces and ASCII, which `(?i)` cannot change."""
    rest = part.replace(_CLASSES[r"\w"], "").replace(_CLASSES[r"\s"], "")
    return _CLASSES[r"\w"] in part and rest.isascii() and not re.search(r"\\[pPx]", rest)


def _parts(pattern: str) -> list[str]:
    """Each is an operator, or matches one character."""
    parts: list[str] = []
    at = depth = 0
    while found := (_CLASS_PART if depth or pattern[at : at + 1] == "[" else _PART).match(
        pattern, at
    ):
        at, part = found.end(), re.sub(r"^\\[uU]\{?(\w+)\}?$", r"\\x{\1}", found[0])
        if depth:
            parts[-1] += _CLASSES.get(part, part)
        elif part[0] == "{":
            parts.append(part.replace(" ", ""))
        else:
            parts.append(f"[{_CLASSES[part]}]" if part in _CLASSES else part)
        if re.fullmatch(r"\[\^?\]?", part):
            depth += 1
        elif part == "]" and depth:
            depth -= 1
    return parts


def _without_anchors(parts: list[str], anchors: tuple[str, ...], forwards: bool) -> list[str]:
    kept, at_edge, groups_at_edge = [], True, [True]
    for part in parts:
        if at_edge and part in anchors:
            continue
        kept.append(part)
        if part[0] == "(" and part[-1] == ")":  # It only sets flags.
            continue
        if part[0] == ("(" if forwards else ")"):
            groups_at_edge.append(at_edge)
        elif part == "|":
            at_edge = groups_at_edge[-1]
        else:
            at_edge = False
            if part[0] in "()" and len(groups_at_edge) > 1:
                groups_at_edge.pop()
    return kept
