"""A token gives back its item, under its key alone."""

import json
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2run.text.items.item import Item, Part
from gpt2run.text.items.tokens import MOST_CHARACTERS, item_named_by, read_token, write_token
from tests.support.server import ROOT

KEY = "a key that only the tests have"
ITEM = Item("potions", [Part("owner", "Silly", "style"), Part("model", "Goose Juice", "name")])
TOKEN = write_token(ITEM, KEY)

parts = st.builds(Part, st.sampled_from(["model", "owner", "visitor"]), *[st.text()] * 3)


@given(st.builds(Item, st.text(), st.lists(parts, min_size=1, max_size=6)))
def test_any_item_comes_back_and_no_chat_app_would_trim_its_token(item):
    token = write_token(item, KEY)
    assert read_token(token, KEY) == item
    assert token[0].isalnum() and token[-1].isalnum()
    assert read_token(token, KEY + "!") is None


def test_no_change_of_a_letter_and_no_cut_opens():
    for at in range(len(TOKEN)):
        for letter in set(string.ascii_letters + string.digits + "-_.é") - {TOKEN[at]}:
            assert read_token(TOKEN[:at] + letter + TOKEN[at + 1 :], KEY) is None
        assert read_token(TOKEN[:at], KEY) is None
    assert read_token(TOKEN + "A", KEY) is None


@pytest.mark.parametrize("after", [".", ").", ",", "!", "…", "。", '"', ">", "_", "/", " "])
def test_punctuation_may_follow(after):
    assert read_token(TOKEN + after, KEY) == ITEM


def test_an_item_that_is_too_large_has_no_token():
    noise = "".join(chr(0x4E00 + at * at % 20_000) for at in range(MOST_CHARACTERS))
    assert write_token(Item("", [Part("model", noise)]), KEY) is None
    assert write_token(Item("", [Part("model", "a" * 2**19)]), KEY) is None


@pytest.mark.parametrize(
    "form", ["{}", "/i/{}", " https://example.com/a/i/{}?utm_source=x#y", "{}."]
)
def test_an_owner_may_name_an_item_by_its_link_in_any_form(form):
    assert item_named_by(form.format(TOKEN)) == ITEM


def test_stored_links_of_version_1_open_and_keep_their_ids():
    stored = json.loads((ROOT / "tests/fixtures/links/v1.json").read_text())
    assert len(stored["links"]) == 2
    for each in stored["links"]:
        item = read_token(each["token"], stored["key"])
        assert (item.id, item.text, item.title) == (each["id"], each["text"], each["title"])
        assert [part.author for part in item.parts] == each["authors"]
