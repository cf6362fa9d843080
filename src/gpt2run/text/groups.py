"""The values of a pattern's named groups in a text that is known to match it."""

import re

TIMEOUT_S = 0.05  # a request may bring the pattern, and some take for ever to backtrack


def group_names(pattern: str) -> list[str]:
    return re.findall(r"(?<!\\)\(\?P?<(\w+)>", pattern)


def group_spans(pattern: str, text: str) -> dict[str, tuple[int, int]] | None:
    import regex

    try:
        found = regex.fullmatch(pattern, text, timeout=TIMEOUT_S)
    except (TimeoutError, regex.error):
        return None
    return {name: found.span(name) for name in found.groupdict()} if found else None
