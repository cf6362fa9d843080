import sys

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gpt2run.host.decoding import NotText, decode_text
from tests.support.reference import run_python

TEXT = "It’s late at the café.\n“Yes,” she said.\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_the_encodings_and_line_ends_that_editors_save(encoding, end):
    assert decode_text(TEXT.replace("\n", end).encode(encoding)) == TEXT


@pytest.mark.parametrize("text", ["", "# coding: cp1252\ncafé", "Ġ t\nâĢ Ļ\nÃĥ ÃĤ\n" * 99, "😀|~^"])
def test_odd_utf8_is_never_taken_for_something_else(text):
    assert decode_text(text.encode()) == text


@pytest.mark.parametrize("text", ["£5", "“x”", "½ cup\n", "plain\n" * 100_000 + "café"], ids=len)
def test_windows_1252_need_not_look_like_prose(text):
    assert decode_text(text.encode("cp1252")) == text


@pytest.mark.parametrize(
    "data", [TEXT.encode() + b"\xe9", b"\x89PNG\0\0", "abc".encode("utf-16-le")]
)
def test_what_is_no_text_is_refused(data):
    with pytest.raises(NotText, match="save it as UTF-8"):
        decode_text(data)


def test_a_start_that_reads_no_text_does_not_import_the_library():
    script = "import sys, gpt2run.cli, gpt2run.web.app; print('charset_normalizer' in sys.modules)"
    assert run_python(sys.executable, script).strip() == "False"


@settings(max_examples=300)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
@example("歌付嫉惩歌付嫉惩")
def test_any_unicode_text_comes_back_exactly(value):
    text = f'# The name of a card\nlabel = "{value}"\n'
    assert decode_text(text.encode()) == decode_text(text.encode("utf-16")) == text
    assert decode_text(value.encode()) == value
