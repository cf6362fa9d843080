"""Numbers, sizes and users' values in the words that messages use."""

import difflib
import math
import textwrap
from collections.abc import Collection


def excerpt(value: object, length: int = 60) -> str:
    """A user's value as one short, printable line."""
    shown = repr(value[: length + 1] if isinstance(value, str | bytes) else value)
    return shown if len(shown) <= length else shown[:length] + "..."


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def size_text(count: float) -> str:
    """A number of bytes as people write it."""
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.{2 if count < 10 * size else 0}f} {unit}"
    return f"{count:.0f} bytes"


def figure(value: float) -> str:
    """Two or three significant digits, and every whole one."""
    if value >= 9.95 or value <= 0:
        return f"{value:,.0f}"
    return f"{value:.{1 - math.floor(math.log10(value))}f}"


def money(value: float) -> str:
    return f"{value:.2f}" if 0.1 <= value < 100 else figure(value)


def span(low: float, high: float, dollars: bool = False) -> str:
    return "-".join(dict.fromkeys(map(money if dollars else figure, (low, high))))


def rate(rps: float) -> str:
    return f"{rps:g} request{'' if rps == 1 else 's'} a second"


def round_up(value: float) -> float:
    """To two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{(math.floor(value / unit) + 1) * unit:.3g}")


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def paragraph(text: str, first: str = "", rest: str = "") -> str:
    return textwrap.fill(
        printable(text), 80, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
    )


def nearest_or_all(name: str, known: Collection[str], quote: str = "") -> str:
    """A hint for someone who has given a name that is not among these."""
    if close := difflib.get_close_matches(name, known, n=1):
        return f"did you mean {quote}{close[0]}{quote}?"
    return f"there are {', '.join(sorted(known))}"
