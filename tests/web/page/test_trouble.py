"""Keys, waits, refusals and failures."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.server import Server, wait_until
from tests.web.page.ui import ACCENTED_KEY, ENDLESS, RATE_LIMITED_KEY

pytestmark = pytest.mark.slow


def test_no_key_is_asked_for_where_none_is_needed(ui, tiny_server):
    expect(ui.open(tiny_server).field("API key")).to_be_hidden()
    assert "Authorization" not in ui.snippet.text_content()


def test_a_key_is_asked_for_and_goes_nowhere_but_the_header(ui, guarded_server):
    urls = []
    ui.page.on("request", lambda request: urls.append(request.url))
    expect(ui.open(guarded_server).field("API key")).to_be_focused()
    expect(ui.notice).to_be_hidden()
    ui.use_key("wrong")
    expect(ui.notice).to_contain_text("That key was not accepted")

    ui.use_key(ACCENTED_KEY)
    expect(ui.story).to_be_focused()
    expect(ui.field("API key")).to_be_hidden()
    ui.generate(Story="Hello", Length=5)
    assert ui.text.startswith("Hello")

    for language in ("curl", "fetch"):
        ui.field(language).check()
        expect(ui.snippet).to_contain_text("Bearer YOUR_KEY")
        assert ACCENTED_KEY not in ui.page.content()
    assert not [url for url in (*urls, ui.page.url) if "for-the-tests" in url]
    assert "for-the-tests" not in str(ui.page.context.storage_state(indexed_db=True))
    ui.page.reload()
    expect(ui.field("API key")).to_be_focused()
    expect(ui.field("API key")).to_have_value("")


def test_a_rate_limit_says_how_long_to_wait(ui, guarded_server):
    headers = {"Authorization": f"Bearer {RATE_LIMITED_KEY}"}
    for _ in range(9):
        assert guarded_server.post("/generate", json={"length": 100}, headers=headers).ok
    ui.open(guarded_server).use_key(RATE_LIMITED_KEY)
    expect(ui.field("API key")).to_be_hidden()
    ui.start(Length=100)
    expect(ui.notice).to_contain_text("You have reached the rate limit")
    expect(ui.notice).to_contain_text(re.compile(r"Try again in \d+ minutes"))


def test_a_full_server_is_said_to_be_busy(ui, many_server):
    ui.open(many_server)
    with many_server.begin(f"length={ENDLESS}"):
        wait_until(lambda: many_server.occupancy() == (1, 0))
        with many_server.begin(f"length={ENDLESS}"):
            wait_until(lambda: many_server.occupancy() == (1, 1))
            ui.start()
            expect(ui.notice).to_contain_text("The server is busy")
    wait_until(lambda: many_server.occupancy() == (0, 0))
    ui.generate()
    expect(ui.notice).to_be_hidden()


def test_a_request_in_the_queue_says_so_until_its_text_begins(ui, many_server):
    ui.open(many_server)
    with many_server.begin(f"length={ENDLESS}"):
        wait_until(lambda: many_server.occupancy() == (1, 0))
        ui.start(Story="Hello", Length=ENDLESS)
        expect(ui.notice).to_contain_text("Waiting for a turn")
    ui.wait_for_text_longer_than(len("Hello"))
    expect(ui.notice).to_be_hidden()


def test_the_wait_counts_down_to_now(ui, tiny_server):
    """Cloud Run's own 429 is plain text."""
    refusal = {"status": 429, "body": "Rate exceeded.", "headers": {"Retry-After": "1"}}
    ui.open(tiny_server).page.route("**/generate", lambda route: route.fulfill(**refusal))
    ui.start()
    expect(ui.notice).to_contain_text("The server is busy")
    expect(ui.notice).to_contain_text("You can try again now")


@pytest.mark.parametrize("ending", ["wakes", "stopped"])
def test_a_cold_start_is_explained_while_the_request_is_held(ui, tiny_server, ending):
    held = []
    ui.open(tiny_server).page.route("**/generate", lambda route: held.append(route))
    ui.start(Length=5)
    expect(ui.notice).to_contain_text("The server is waking up")
    if ending == "wakes":
        held[0].continue_()
    else:
        ui.button("Stop").click()
    expect(ui.status).to_have_text("Reached the length." if ending == "wakes" else "Stopped.")
    expect(ui.notice).to_be_hidden()


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (lambda route: route.abort(), "cannot be reached"),
        (lambda route: route.fulfill(status=503, body="<h1>Away</h1>"), "not available"),
        (lambda route: route.fulfill(content_type="text/html", body="Sign in"), "not the API's"),
    ],
    ids=["offline", "platform error", "sign-in page"],
)
def test_the_page_recovers_from_what_stands_before_the_server(ui, tiny_server, answer, words):
    ui.page.route("**/v1/models", answer, times=1)
    ui.page.goto(tiny_server.url + "/ui")
    expect(ui.notice).to_contain_text(words)
    ui.press("Try again")
    ui.loaded().generate()
    expect(ui.notice).to_be_hidden()
    ui.page.route("**/generate", answer)
    ui.start()
    expect(ui.notice).to_contain_text(words)


@pytest.mark.parametrize(
    ("end", "words"),
    [
        ("", "The connection was lost"),
        ('data: {"error": {"code": "internal_error", "message": "it broke"}}\n\n', "it broke"),
    ],
    ids=["closes", "error event"],
)
def test_a_stream_without_its_end_is_a_failure(ui, tiny_server, end, words):
    ui.open(tiny_server).answer_with({"text": "so far"}, end=end)
    ui.start()
    expect(ui.notice).to_contain_text(words)
    expect(ui.status).to_have_text("Not finished.")
    assert ui.text == "so far"
    ui.write(" and on")
    assert ui.text == "so far and on"


def test_a_bad_seed_is_explained_beside_its_field_on_a_phone(either_ui, tiny_server):
    ui = either_ui
    ui.page.set_viewport_size({"width": 390, "height": 720})
    ui.open(tiny_server).start(Story="Kept", Seed="<b>x</b>")
    expect(ui.problem).to_have_text("Use a whole number, or leave this empty.")
    expect(ui.problem).to_be_in_viewport()
    expect(ui.page.locator("#seed")).to_be_in_viewport()
    expect(ui.page.locator("#seed")).to_be_focused()
    assert ui.text == "Kept"


def test_a_slow_start_is_not_called_a_queue_and_a_silence_is_not_called_writing(ui, tiny_server):
    ui.page.clock.install()
    ui.open(tiny_server).hold_stream()
    with ui.page.expect_response("**/ready"):
        ui.page.clock.fast_forward(3000)
    expect(ui.notice).to_contain_text("Getting ready to write")
    ui.feed("One")
    expect(ui.story).to_have_value("One")
    ui.page.clock.fast_forward(11_000)
    expect(ui.notice).to_contain_text("The server has gone quiet")
    expect(ui.status).to_have_text("Waiting…")
    ui.feed(" more")
    expect(ui.notice).to_be_hidden()


def test_the_length_stops_at_the_server_s_limit(ui, tiny_model):
    with Server(model=tiny_model, max_length=50) as server:
        expect(ui.open(server).field("Length slider")).to_have_attribute("max", "50")
        assert ui.generate()["length"] == 50


def test_a_server_that_dies_while_writing_is_reported(ui, slow_model):
    with Server(model=slow_model, deadline_ms=0) as server:
        ui.open(server).start(Length=ENDLESS)
        ui.wait_for_text_longer_than(0)
        server.runner.kill()
        expect(ui.notice).to_contain_text("The server is not available")
        expect(ui.button("Continue")).to_be_enabled()
