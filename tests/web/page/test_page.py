"""The page itself: keyboard, phone, dark mode, its policy and its address."""

import re

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.web.page.ui import ENDLESS, summary

pytestmark = pytest.mark.slow


def violations(ui):
    found = Axe().run(ui.page).response["violations"]
    return [(each["id"], [node["target"] for node in each["nodes"]]) for each in found]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_axe_finds_no_fault_in_either_page(new_ui, tiny_server, site_server, scheme):
    ui = new_ui(color_scheme=scheme).open(tiny_server)
    ui.fill(Memory="A keeper")
    ui.field("curl").check()
    ui.fill(Story="An earlier one")
    ui.press("New")
    ui.earlier()
    ui.answer_with({"text": " more"}, summary(), times=3)
    ui.generate("Alternatives", Story="Hello")
    ui.start(Seed="x")
    expect(ui.problem).to_be_visible()
    assert violations(ui) == []
    ink = ui.story.evaluate("(story) => parseInt(getComputedStyle(story).color.slice(4))")
    assert (ink > 128) == (scheme == "dark")

    ui.open(site_server).generate("Brew")
    ui.answer_with(end="")
    ui.start("Brew")
    expect(ui.notice).to_contain_text("connection was lost")
    assert violations(ui) == []


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_axe_finds_no_fault_in_an_owners_pages_or_a_conversation(
    new_ui, curated_server, chat_server, scheme
):
    ui = new_ui(color_scheme=scheme, viewport={"width": 320, "height": 700})
    link = curated_server.generate(owner="W" * 30)["link"]
    for path in (link, "/gallery", "/i/broken", "/ui"):
        ui.page.goto(curated_server.url + path)
        expect(ui.page.locator("h2").first).to_be_visible()
        assert violations(ui) == []
        assert ui.page.evaluate("document.documentElement.scrollWidth") == 320
    ui.open(chat_server).generate("Send", Message="Hello")
    assert violations(ui) == []


def test_the_keyboard_alone_reaches_each_control_writes_and_stops(ui, many_server):
    keyboard = ui.open(many_server).page.keyboard
    expect(ui.story).to_be_focused()
    keyboard.type("Two\nlines")
    passed = []
    for _ in range(14):
        keyboard.press("Tab")
        passed.append(
            ui.page.evaluate("document.activeElement.id || document.activeElement.innerText")
        )
        if passed[-1] == "Sampling":
            keyboard.press("Enter")
        if value := {"length": str(ENDLESS), "truncate": "never written"}.get(passed[-1]):
            keyboard.type(value)
    commands = ["continue", "retry", "alternatives", "stop", "Memory", "Sampling"]
    dials = ["length", "temperature", "top_k", "top_p", "repetition_penalty"]
    assert passed == [*commands, *dials, "truncate", "seed", "finish_sentence"]

    keyboard.press("Control+Enter")
    ui.wait_for_text_longer_than(len("Two\nlines"))
    keyboard.press("Control+Enter")  # starts no second one
    ui.wait_for_text_longer_than(len(ui.text))
    assert many_server.occupancy() == (1, 0)
    keyboard.press("Escape")
    expect(ui.status).to_have_text("Stopped.")
    assert ui.text.startswith("Two\nlines")


@pytest.mark.parametrize("width", [320, 840])
def test_nothing_scrolls_sideways(new_ui, many_server, width):
    ui = new_ui(viewport={"width": width, "height": 700}, is_mobile=True, has_touch=True)
    ui.open(many_server).generate(Story="W" * 300, Seed=2**64 - 1)
    assert ui.page.evaluate("document.documentElement.scrollWidth") == width
    ui.pick("verse").generate("Make one", First_line="W" * 300)
    expect(ui.item).to_contain_text("W" * 300)
    assert ui.page.evaluate("document.documentElement.scrollWidth") == width


def test_the_policy_stops_an_inline_script(browser, tiny_server):
    """The other tests find no violation. This one shows that there is a policy to violate."""
    with browser.new_page() as page:
        page.goto(tiny_server.url + "/ui")
        outcome = page.evaluate(
            """new Promise((resolve) => {
                window.ran = () => resolve("ran");
                addEventListener("securitypolicyviolation", (event) => resolve(event.blockedURI));
                const script = document.createElement("script");
                script.text = "ran()";
                document.body.append(script);
            })"""
        )
    assert outcome == "inline"


def test_the_page_works_below_a_path_prefix(ui, tiny_server):
    prefix, statuses = tiny_server.url + "/apps/writer", {}

    def proxy(route):
        url = route.request.url
        reply = route.fetch(url=url.replace(prefix, tiny_server.url))
        statuses[url] = reply.status
        route.fulfill(response=reply)

    ui.page.route(re.compile(""), proxy)
    ui.page.goto(prefix + "/ui")
    ui.generate(Story="Hello", Length=5)
    assert set(statuses.values()) == {200}
    assert all(url.startswith(prefix + "/") for url in statuses)
    expect(ui.snippet).to_contain_text(prefix + "/generate")
