"""The visitors' page tells the truth when things change or fail, in both browsers."""

import pytest
from playwright.sync_api import expect

from tests.support.server import Server
from tests.support.sites import POTIONS, write_site
from tests.web.page.ui import BOTH_BROWSERS, KEY, PLAIN_HOST

pytestmark = [pytest.mark.slow, BOTH_BROWSERS]


def test_a_link_and_an_open_tab_outlive_a_change_of_template_and_model(
    ui, tiny_model, slow_model, tmp_path
):
    template = write_site(tmp_path)
    with Server(model=tiny_model, template=template) as first:
        ui.open(first).generate("Brew", Made_for="Ada")
        link, item = ui.page.url, ui.item.inner_text()
    template.write_text(POTIONS.replace("price", "cost").replace("Brew", "Stir"))
    with Server(model=slow_model, template=template, port=first.port):
        ui.press("Brew")
        expect(ui.notice).to_contain_text("This site has just changed")
        expect(ui.loaded().field("Made for")).to_have_value("Ada")
        ui.generate("Stir")
        expect(ui.item.locator("dt")).to_contain_text(["Cost"])
        ui.page.goto(link + ".")
        assert ui.item.inner_text() == item
        title = ui.page.locator("meta[property='og:title']").get_attribute("content")
        assert title == item.partition("\n")[0]


@pytest.mark.parametrize(
    "rest", ["#colour=Blue&seed=5.", "#seed=1&length=0&prefix=Any+words&owner=Any+words"]
)
def test_an_address_never_gives_the_page_an_item_and_the_button_works(ui, site_server, rest):
    expect(ui.open(site_server, rest).notice).to_contain_text("That link no longer opens")
    assert (ui.requests, ui.item.is_visible()) == ([], False)
    assert set(ui.generate("Brew")) == {"seed", "colour", "truncate", "stream"}
    expect(ui.status).to_have_text("Done.")


def test_a_broken_link_says_so_and_leads_to_the_site(ui, site_server):
    ui.page.goto(site_server.url + site_server.generate()["link"][:-5])
    expect(ui.page.get_by_role("heading", level=2)).to_have_text("This link does not open")
    ui.page.get_by_role("link", name="Brew").click()
    ui.loaded().generate("Brew")


def test_keys_or_a_failed_first_load_never_show_the_editor(ui, tiny_model, site_server, tmp_path):
    with Server(model=tiny_model, template=write_site(tmp_path), api_keys=KEY) as server:
        expect(ui.open(server).page.get_by_role("button")).to_have_text(["Use key"])
        expect(ui.story).to_be_hidden()
        ui.use_key(KEY)
        ui.generate("Brew")
    ui.page.add_init_script("window.working = fetch; window.fetch = () => Promise.reject()")
    ui.page.goto(site_server.url + "/ui")
    expect(ui.notice).to_contain_text("cannot be reached")
    expect(ui.page.get_by_role("button")).to_have_text(["Try again"])


def test_a_limit_that_one_request_exceeds_is_not_blamed_on_the_visitor(ui, tiny_model, tmp_path):
    """The start checks the default model, and this one is loaded later."""
    write_site(tmp_path).rename(tmp_path / "second.toml")
    models = f"first={tiny_model},second={tiny_model}"
    with Server(model=models, template=tmp_path, rate_limit="50/hour") as server:
        ui.open(server, "?model=second").start("Brew")
        expect(ui.notice).to_contain_text("its owner needs to look into it")


@pytest.mark.parametrize(
    ("ending", "words"),
    [("escape", "Stopped."), ("lost", "Not finished."), ("length", "cut short")],
)
def test_an_unfinished_item_never_replaces_the_last_and_back_clears_its_error(
    ui, site_server, ending, words
):
    ui.open(site_server).generate("Brew")
    first = ui.item.inner_text()
    ui.generate("Brew")
    last, link = ui.item.inner_text(), ui.field("Link to this one").input_value()
    ui.hold_stream("Brew")
    ui.feed("a stub")
    expect(ui.item).to_have_text("a stub")
    if ending == "escape":
        ui.page.keyboard.press("Escape")
    elif ending == "lost":
        ui.page.evaluate("held[0].stream.close()")
    else:
        ui.finish("length")
    expect(ui.status).to_contain_text(words)
    assert (ui.item.inner_text(), ui.field("Link to this one").input_value()) == (last, link)
    ui.page.evaluate("history.back()")
    expect(ui.item).to_have_text(first, use_inner_text=True)
    expect(ui.notice).to_be_hidden()
    expect(ui.status).to_have_text("")


def test_the_bare_address_over_plain_http_gives_the_page_and_copy_copies(ui, site_server):
    ui.page.goto(f"http://{PLAIN_HOST}:{site_server.port}/")
    assert ui.page.evaluate("isSecureContext") is False
    ui.loaded().generate("Brew")
    ui.press("Copy link")
    ui.field("Made for").press("Control+v")
    expect(ui.field("Made for")).to_have_value(ui.page.url)
