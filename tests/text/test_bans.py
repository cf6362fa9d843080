import contextlib
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2run.constraints.checks import Bans
from gpt2run.errors import UserError
from gpt2run.text.bans import BanList
from gpt2run.text.template_file import bundled_template, read_template

THAI = "ประเทศไทยรวมเลือดเนื้อชาติเชื้อไทย"


@pytest.mark.parametrize(
    ("entry", "banned", "allowed"),
    [
        ("cafe\u0301", "So Café it is", "the cafe"),
        ("café", "So Cafe\u0301 it is", "the cafe"),
        ("won’t", "I won't", "I won it"),
        ("won't", "I won’t", "I won it"),
        ("l’e\u0301t*", "l'été", "le thé"),
        ("ass", "an ＡＳＳ!", "class"),
        ("York", "Yo\u200br\u00adk", "Yorkshire"),
        ("York", "我在York住", "Yorkshire"),
        ("New York", "new\n\nyork", "New Yorker"),
        ("New York", r'"New\u000AYork"', r'"New\u0041York"'),
        ("York", r'"New\nYork"', r'"New\tYorkshire"'),
        ("猫", "这是一只猫吗", "这是一只狗"),
        ("猫*", "一只猫", "一只狗"),
        ("バカ", "このバカやろう", "バス"),
        ("バカ", "このハ\u3099カ", "バス"),
        ("바보", "너는 바보야", "바다"),
        ("แมว", "ฉันรักแมวมาก", "ฉันรักหมา"),
        (THAI, f"เพลง{THAI}ดี", THAI[:-1]),
        ("कम", "यह कम है", "कमी"),
        ("ayı", "AYI", "ayıp"),
        ("İSTANBUL", "istanbul", "stan"),
        ("straße", "STRASSE", "strassen"),
        ("*", "*nods*", "nods"),
        ("＊", "*nods*", "nods"),
        ("😀", r"\ud83d\ude00", r"\ud83d\ude01"),
        ("**", "**bold**", "*nods"),
        ("\n", "a\nb", "a b"),
        ("\n\n", "a\n\nb", "a\nb\n"),
        ("*damn*", "Goddamned", "dam"),
        ("f" + "*" * 245 + "k", "fork", "forks"),
        ("❤️", "I ❤ it", "I love it"),
    ],
)
def test_an_entry_matches_however_it_is_written(entry, banned, allowed):
    bans = BanList([entry])
    assert (bans.occurs_in(banned), bans.occurs_in(allowed)) == (True, False)


@pytest.mark.parametrize("entry", ["a*" * 9, "傻*逼", "x" * 257])
def test_an_entry_that_cannot_be_enforced_is_refused_by_name(entry):
    with pytest.raises(ValueError, match=entry[:2].replace("*", r"\*")):
        BanList(["fine", entry])


@given(st.text(max_size=6), st.text(st.sampled_from("\\uUd8e0*＊\x1c\u200b\n nN"), max_size=9))
def test_any_entry_is_refused_or_bans_itself(first, second):
    for entry in filter(None, (first, second, first + second)):
        with contextlib.suppress(ValueError):
            assert BanList([entry]).occurs_in(entry) or "*" in unicodedata.normalize("NFKC", entry)


def test_an_escape_that_is_open_again_after_a_take_back_is_read_anew():
    check = Bans(BanList(["York"]), "")
    assert check.fault("Y\\u006 so ", None) is None
    check.keep(6)
    assert check.fault("Y\\u006frk", "length") == 0


def template_with(tmp_path, data):
    (tmp_path / "t.toml").write_text('banned = "words.txt"')
    (tmp_path / "words.txt").write_bytes(data)
    return read_template(tmp_path / "t.toml")


@pytest.mark.parametrize(
    "text",
    [
        "damn\nhell",
        "damn,\r\nhell,,\r\n,\r\n",
        "damn;\nhell\t",
        '"damn"\n"hell",',
        "# Mild ones\ndamn  # mild\nhell #",
        "\ufeffdamn\n\ufeffhell",
    ],
)
def test_a_list_is_read_as_it_was_meant(tmp_path, text):
    assert template_with(tmp_path, text.encode()).banned == ["damn", "hell"]


def test_signs_within_an_entry_stay(tmp_path):
    found = template_with(tmp_path, b'"well, damn"\n#tag\nC#\n1,000').banned
    assert found == ["well, damn", "#tag", "C#", "1,000"]


@pytest.mark.parametrize(
    "line",
    [
        b"damn, hell",
        b"damn;hell",
        b"damn\thell",
        "damn\ufeffhell".encode(),
        "чёрт".encode("cp1251"),
    ],
)
def test_an_ambiguous_list_is_refused_with_its_line(tmp_path, line):
    with pytest.raises(UserError, match=r"words\.txt.*line 2"):
        template_with(tmp_path, b"fine\n" + line)


def test_a_stored_bundles_list_is_read_as_it_always_was():
    files = {"template.toml": b'banned = "x"', "banned.txt": "café\r\nwell, no".encode("cp1252")}
    assert bundled_template(files, "old").banned == ["café", "well, no"]


@pytest.mark.parametrize("before", [0, 2045, 2046, 2047, 2048, 4095, 50_000])
def test_a_phrase_is_found_wherever_it_lies_in_a_long_text(before):
    bans = BanList(["new york city"])
    assert bans.occurs_in("猫" * before + "New York City" + "猫" * 3000)
    assert not bans.occurs_in("猫" * before + "New York 猫 City")


def test_a_long_text_lets_other_requests_in_and_a_short_one_does_not_pause(monkeypatch):
    pauses = []
    monkeypatch.setattr("time.sleep", pauses.append)
    assert not BanList(["york"]).occurs_in("猫" * 5000)
    assert not pauses
    assert not BanList(["york"]).occurs_in("猫" * 100_000)
    assert len(pauses) >= 9
