"""The visitors' page, on a model under a pattern."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.server import Server
from tests.support.sites import write_site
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


def test_a_link_gives_a_friend_the_same_item_without_a_script(either_ui, new_ui, site_server):
    ui = either_ui.open(site_server)
    ui.field("Colour").select_option("Blue")
    ui.generate("Brew", Made_for="Zoë & #1")
    link, item = ui.field("Link to this one").input_value(), ui.item.inner_text()
    assert link == ui.page.url

    friend = new_ui(java_script_enabled=False)
    friend.page.goto(link)
    assert friend.item.inner_text() == item
    friend.page.get_by_role("link", name="Brew").click()
    assert friend.page.url == f"{site_server.url}/ui"

    ui.generate("Brew")
    assert ui.item.inner_text() != item
    ui.page.go_back()
    expect(ui.item).to_have_text(item, use_inner_text=True)
    assert len(ui.requests) == 2


def test_a_curated_site_opens_on_an_item_in_the_owners_colour_and_has_a_gallery(ui, curated_server):
    expect(ui.open(curated_server).item.get_by_role("heading")).to_contain_text("Potion")
    assert ui.requests == []
    expect(ui.page.get_by_role("contentinfo")).to_have_text('Thanks to "<u>all</u>" who helped.')
    red, green, blue = map(
        int,
        re.findall(
            r"\d+", ui.button("Brew").evaluate("(b) => getComputedStyle(b).backgroundColor")
        ),
    )
    assert red > green > blue == 0
    for name in ("Gallery", "Next", "Potion 39"):
        ui.page.get_by_role("link", name=name).click()
    expect(ui.page).to_have_title("Potion 39 · The <b>Potion</b> Shop")


def test_a_required_field_does_not_keep_a_curated_site_from_opening(ui, tiny_model, tmp_path):
    template = write_site(tmp_path, items=1)
    template.write_text(template.read_text().replace("refused =", "required = true\nrefused ="))
    with Server(model=tiny_model, template=template) as server:
        expect(ui.open(server).item).to_contain_text("Potion 0")
        expect(ui.problem).to_have_count(0)


def test_a_site_that_is_not_live_has_no_fields_and_shows_chosen_items(ui, tiny_model, tmp_path):
    with Server(model=tiny_model, template=write_site(tmp_path, "live = false", 5000)) as server:
        first = ui.open(server, "?developer").item.inner_text()
        expect(ui.page.get_by_role("combobox")).to_have_count(0)
        ui.press("Brew")
        expect(ui.item).not_to_have_text(first, use_inner_text=True)
        assert (ui.requests, "/i/" in ui.page.url) == ([], True)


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


def test_markup_in_a_field_or_a_stream_stays_text(ui, site_server):
    ui.open(site_server).generate("Brew", Made_for=MARKUP)
    expect(ui.item.locator(".visitors")).to_have_text(MARKUP)
    assert ui.page.locator("main img, main script, main b").count() == 0
    ui.hold_stream("Brew")
    ui.feed(MARKUP)
    expect(ui.item).to_have_text(MARKUP)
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
