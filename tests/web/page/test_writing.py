"""Streaming, Stop and the figures."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.llamas import write_llama
from tests.support.server import Server, wait_until
from tests.web.page.ui import ENDLESS, MARKUP, passage, summary

pytestmark = pytest.mark.slow


def test_the_page_shows_what_the_api_gives_for_its_controls(ui, tiny_server):
    sent = ui.open(tiny_server).generate(
        Story="\n\nCafé 🌊 ",
        Memory="Ada",
        Length=40,
        Temperature=1.1,
        Repetition_penalty=1.2,
        Seed=7,
    )
    assert sent == {
        "prefix": "\n\nCafé 🌊 ",
        "memory": "Ada\n",
        "length": 40,
        "temperature": 1.1,
        "top_k": 40,
        "repetition_penalty": 1.2,
        "seed": 7,
        "include_prefix": False,
        "context_shift": True,
        "stream": True,
    }
    assert ui.marked == [passage(tiny_server, sent)]
    assert ui.text == sent["prefix"] + ui.marked[0]
    expect(ui.page.get_by_text("Your text ended in a space")).to_be_visible()
    ready = tiny_server.get("/ready").json()
    expect(ui.page.locator("#facts")).to_have_text(
        "{model} · {precision} · {device}".format(**ready)
    )


def test_the_length_is_honoured_after_a_story_longer_than_the_window(either_ui, tiny_server):
    either_ui.open(tiny_server).generate(Story="x" * 300, Length=250)
    expect(either_ui.page.locator("#tokens")).to_contain_text("250 tokens in")


def test_a_llama_continues_a_story_longer_than_its_window(ui, tmp_path):
    with Server(model=write_llama(tmp_path)) as server:
        ui.open(server).page.get_by_role("radio", name="Write").check()
        sent = ui.generate(Story="x" * 300, Memory="Ada", Length=40, Seed=7)
        assert ui.text == "x" * 300 + passage(server, sent) != "x" * 300


def test_a_slider_sets_its_number_and_top_p_turns_top_k_off(ui, tiny_server):
    ui.open(tiny_server).field("Top-p slider").fill("0.9")
    expect(ui.field("Top-k")).to_be_disabled()
    sent = ui.start(Cut_at=r"\n\n")
    assert (sent["top_p"], sent["truncate"], "top_k" in sent) == (0.9, "\n\n", False)


def test_text_arrives_while_the_server_writes_and_stop_ends_both(either_ui, many_server):
    ui = either_ui
    seed = ui.open(many_server).start(Length=ENDLESS)["seed"]
    ui.wait_for_text_longer_than(0)
    ui.wait_for_text_longer_than(len(ui.text))
    assert many_server.occupancy() == (1, 0)

    left = many_server.log.count("client_left")
    ui.press("Stop")
    expect(ui.status).to_have_text("Stopped.")
    expect(ui.button("Seed")).to_have_text(f"Seed {seed}")
    kept = ui.text
    wait_until(lambda: many_server.log.count("client_left") > left)
    wait_until(lambda: many_server.occupancy() == (0, 0))
    assert ui.text == kept != ""
    expect(ui.notice).to_be_hidden()
    expect(ui.button("Continue")).to_be_focused()

    sent = ui.generate(Length=5, Seed=1)
    assert ui.text == kept + passage(many_server, sent)


def test_markup_stays_text(ui, tiny_server):
    ui.open(tiny_server).generate(Story=MARKUP, Length=3)
    assert ui.text.startswith(MARKUP)
    ui.answer_with({"text": MARKUP[:9]}, {"text": MARKUP[9:]}, {"text": MARKUP}, summary())
    ui.generate(Story="")
    assert ui.text == MARKUP * 2
    assert ui.page.locator("main img, main script, main b").count() == 0
    assert ui.page.evaluate("window.ran") is None


def test_the_speed_comes_from_the_count_of_tokens_and_not_of_events(ui, tiny_server):
    ui.open(tiny_server).answer_with({"text": "one event"}, summary(tokens=500))
    ui.page.evaluate("() => { let now = 0; performance.now = () => (now += 2000); }")
    ui.generate()
    figures = ui.page.locator("#figures").text_content()
    seconds, speed = re.search(r"500 tokens in (\S+) s\s+(\S+) tokens/s", figures).groups()
    assert float(seconds) >= 2
    assert float(speed) == pytest.approx(500 / float(seconds), abs=0.5)


def test_the_seed_shown_gives_the_same_text_again(ui, tiny_server):
    seed = ui.open(tiny_server).generate(Length=30)["seed"]
    first = ui.text
    ui.button("Seed").click()
    assert ui.generate(Story="")["seed"] == seed
    assert ui.text == first


def test_a_seed_of_64_bits_is_not_rounded(ui, tiny_server):
    seed = 2**64 - 1
    sent = ui.open(tiny_server).generate(Length=30, Seed=seed)
    assert ui.text == passage(tiny_server, sent | {"seed": seed})
    expect(ui.button("Seed")).to_have_text(f"Seed {seed}")


@pytest.mark.parametrize(
    ("reason", "words"), [("deadline", "time limit"), ("shutdown", "shutting")]
)
def test_a_text_that_was_cut_short_says_why(ui, tiny_server, reason, words):
    ui.open(tiny_server).answer_with({"text": "half"}, summary(reason))
    ui.start()
    expect(ui.status).to_contain_text(re.compile(f"Cut short.*{words}"))
