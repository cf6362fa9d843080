"""The visitors' page, on a model under a pattern."""

import re
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from tests.web.page.ui import MARKUP, summary

pytestmark = pytest.mark.slow


def test_the_page_has_the_owner_s_words_and_lays_out_the_fields(either_ui, site_server):
    ui = either_ui.open(site_server)
    expect(ui.page).to_have_title("The <b>Potion</b> Shop")
    expect(ui.page.get_by_text("Brewed <i>while</i> you wait.")).to_be_visible()
    expect(ui.page.get_by_role("button")).to_have_text(["Brew"])

    sent = ui.generate("Brew", Made_for="Ada")
    name, *others = site_server.generate(**sent | {"stream": False})["fields"].values()
    expect(ui.item.get_by_role("heading")).to_have_text(name)
    expect(ui.item.locator("dt")).to_have_text(["Colour", "Made for", "Price", "Side effect"])
    expect(ui.item.locator("dd")).to_have_text(["Red", "Ada", *others])
    words = ui.page.locator("body").inner_text()
    assert not re.search(r"(?i)\b(token|seed|prompt|sampling|code|gpt2run|model)", words)


def test_a_link_gives_a_friend_the_same_item_and_generates_once(either_ui, new_ui, site_server):
    ui = either_ui.open(site_server)
    ui.field("Colour").select_option("Blue")
    ui.generate("Brew", Made_for="Zoë & #1")
    link, item = ui.field("Link to this one").input_value(), ui.item.text_content()
    assert link == ui.page.url

    friend = new_ui()
    friend.page.goto(link)
    expect(friend.status).to_have_text("Done.")
    assert friend.item.text_content() == item
    expect(friend.field("Made for")).to_have_value("Zoë & #1")
    friend.page.reload()
    expect(friend.item).to_have_text(item)
    assert len(friend.requests) == 1

    friend.generate("Brew")
    assert friend.item.text_content() != item
    friend.page.go_back()
    expect(friend.item).to_have_text(item)
    assert len(friend.requests) == 2


def test_a_link_that_failed_is_tried_again_by_the_button(ui, site_server):
    ui.answer_with(end="", times=1)
    ui.open(site_server, "#colour=Blue&seed=5&nsamples=100")
    expect(ui.notice).to_contain_text("connection was lost")
    assert ui.generate("Brew") == {"colour": "Blue", "seed": 5, "stream": True}


def test_the_code_gives_the_item_that_is_shown(ui, site_server):
    seed = ui.open(site_server, "?developer").generate("Brew")["seed"]
    expect(ui.snippet).to_contain_text(f'"seed": {seed}')


@pytest.mark.parametrize(
    ("value", "words"), [("Nobody", "not available here"), ("hemlock", "a word which is not")]
)
def test_a_refused_value_is_explained_beside_its_field(either_ui, site_server, value, words):
    either_ui.open(site_server).start("Brew", Made_for=value)
    expect(either_ui.page.locator("#field-owner + #problem")).to_contain_text(words)
    expect(either_ui.field("Made for")).to_be_focused()
    expect(either_ui.notice).to_be_hidden()


def test_markup_in_a_link_or_a_field_stays_text(ui, site_server):
    ui.answer_with({"text": MARKUP}, summary("stop") | {"fields": {"side_effect": MARKUP}})
    ui.open(site_server, "#" + urlencode({"owner": MARKUP, "seed": 1}))
    expect(ui.item.locator("dd")).to_have_text([MARKUP, MARKUP])
    assert ui.page.locator("main img, main script, main b").count() == 0


@pytest.mark.parametrize(
    ("reason", "words"), [("deadline", "cut short"), ("content_filter", "did not turn out")]
)
def test_an_unfinished_item_says_so_and_has_no_link(ui, site_server, reason, words):
    ui.open(site_server).answer_with({"text": "half"}, summary(reason))
    ui.start("Brew")
    expect(ui.status).to_contain_text(words)
    expect(ui.button("Copy link")).to_be_hidden()


def test_the_listing_keeps_the_template_s_secrets(site_server):
    reply = site_server.get("/v1/models/tiny")
    assert reply.json()["template"]["groups"] == ["name", "price", "side_effect"]
    assert not re.search("hidden|hemlock|nobody", reply.text)
