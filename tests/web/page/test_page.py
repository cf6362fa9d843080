"""The page itself: keyboard, phone, dark mode, its policy and its address."""

import re

import pytest
from playwright.sync_api import expect

from tests.web.page.ui import ENDLESS

LUMINANCES = """(element) => {
    const luminance = (colour) => {
        const [r, g, b] = colour.match(/[\\d.]+/g).map((value) => (value / 255) ** 2.2);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b;
    };
    let behind = element;
    while (getComputedStyle(behind).backgroundColor === "rgba(0, 0, 0, 0)") {
        behind = behind.parentElement;
    }
    const colours = [getComputedStyle(element).color, getComputedStyle(behind).backgroundColor];
    return colours.map(luminance);
}"""

pytestmark = pytest.mark.slow


def test_the_keyboard_alone_writes_stops_and_changes_a_setting(ui, many_server):
    keyboard = ui.open(many_server).page.keyboard
    expect(ui.field("Prompt")).to_be_focused()
    keyboard.type("Two\nlines")
    passed = []
    for _ in range(12):
        keyboard.press("Tab")
        passed.append(ui.page.evaluate("document.activeElement.id"))
        if value := {"length": str(ENDLESS), "truncate": "never written"}.get(passed[-1]):
            keyboard.type(value)
    dials = ["length", "temperature", "top_k", "top_p", "repetition_penalty"]
    assert passed == ["generate", "output", *dials, "truncate", "seed", "", "copy-code", "snippet"]

    keyboard.press("Control+Enter")
    ui.wait_for_text_longer_than(len("Two\nlines"))
    keyboard.press("Control+Enter")  # starts no second one
    ui.wait_for_text_longer_than(len(ui.text))
    assert many_server.occupancy() == (1, 0)
    keyboard.press("Escape")
    expect(ui.status).to_have_text("Stopped.")
    assert ui.text.startswith("Two\nlines")


@pytest.mark.parametrize("width", [320, 390, 840])
def test_nothing_scrolls_sideways(new_ui, many_server, width):
    ui = new_ui(viewport={"width": width, "height": 700}, is_mobile=True, has_touch=True)
    ui.open(many_server).field("Model").select_option("reddit-titles")
    ui.generate(Prompt="W" * 300, Seed=2**64 - 1)
    assert ui.page.evaluate("document.documentElement.scrollWidth") == width
    ui.start(Subreddit="legaladvice")
    expect(ui.notice).to_be_visible()
    assert ui.page.evaluate("document.documentElement.scrollWidth") == width


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_colours_follow_the_system_and_can_be_read(new_ui, tiny_server, scheme):
    ui = new_ui(color_scheme=scheme).open(tiny_server)
    ui.generate(Prompt="Hello")
    ui.start(Seed="x")
    expect(ui.notice).to_be_visible()
    ink, paper = ui.output.evaluate(LUMINANCES)
    assert (paper < ink) == (scheme == "dark")
    for part in ("#facts", "#generate", ".opening", "#status", "#notice-title", "#length-hint"):
        darker, lighter = sorted(ui.page.locator(part).evaluate(LUMINANCES))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, part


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
    ui.generate(Prompt="Hello", Length=5)
    assert set(statuses.values()) == {200}
    assert all(url.startswith(prefix + "/") for url in statuses)
    expect(ui.snippet).to_contain_text(prefix + "/generate")
