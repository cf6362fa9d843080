"""Turns the bytes of a file that a person saved into text."""


class NotText(UnicodeError):
    """Its message follows the word "found"."""


def decode_text(data: bytes) -> str:
    """UTF-8, UTF-16 with a byte-order mark, or Windows-1252. Every line end becomes `\\n`."""
    from charset_normalizer import from_bytes  # HTTP workers seldom read a text file

    # With no sample to judge, the library takes the first encoding in which all of the bytes are
    # valid. With one, it takes rare Chinese characters in UTF-8 for Windows-1252, and refuses "£5".
    match = from_bytes(
        data,
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        steps=1,
        chunk_size=0,
        preemptive_behaviour=False,
    ).best()
    if match is None or "\0" in (text := str(match)):
        raise NotText("binary data, a stray byte or an unknown encoding; save it as UTF-8 text")
    return text.replace("\r\n", "\n").replace("\r", "\n")
