"""Turns the bytes of a file that a person saved into text."""

import math

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # in order of preference
_MOST_CHAOS = 0.2  # the library's own default


class NotText(UnicodeError):
    """Its message follows the word "found"."""


def decode_text(data: bytes) -> str:
    """UTF-8, UTF-16 with a byte-order mark, or Windows-1252. Every line end becomes `\\n`."""
    from charset_normalizer import from_bytes  # most starts read no text file

    # Valid UTF-8 must win even if it looks odd, as rare Chinese characters do to the library's
    # ranking. So only Windows-1252, which almost any bytes are, has to look like text.
    matches = from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    likely = [each for each in matches if each.encoding != "cp1252" or each.chaos < _MOST_CHAOS]
    match = min(likely, key=lambda each: _ENCODINGS.index(each.encoding), default=None)
    if match is None or "\0" in (text := str(match)):
        raise NotText("binary data, a stray byte or an unknown encoding; save it as UTF-8 text")
    return text.replace("\r\n", "\n").replace("\r", "\n")
