"""The editor loses nothing that was typed, in any number of tabs and in both browsers."""

import json
import random
import re

import pytest
from playwright.sync_api import expect

from tests.support.server import ROOT
from tests.web.page.ui import BOTH_BROWSERS, passage

pytestmark = [pytest.mark.slow, BOTH_BROWSERS]

# Every text that Undo, Redo or Earlier could bring back, from the storage alone.
RECOVERABLE = """async () => {
    const { Shelf } = await import(new URL("ui/shelf.js", location));
    const { Draft } = await import(new URL("ui/draft.js", location));
    return new Shelf("story").records.flatMap(({ content }) => {
        const draft = new Draft(content.story);
        while (draft.canRedo) draft.redo();
        const texts = [draft.now.text];
        while (draft.canUndo) draft.undo(), texts.push(draft.now.text);
        return texts;
    }).join("\\n");
}"""


def reloaded(ui):
    ui.page.reload()
    return ui.loaded()


def test_typing_in_one_tab_while_the_model_writes_in_another_keeps_both(ui, new_ui, tiny_server):
    ui.open(tiny_server).story.press_sequentially("Once")
    other = new_ui(beside=ui).open(tiny_server)
    ui.hold_stream()
    ui.feed(" upon")
    expect(other.story).to_have_value("Once upon")
    other.story.press("Control+End")
    for letter in " my letters":
        other.page.keyboard.type(letter)
        ui.feed(" a")
    ui.finish()
    ui.settle()
    assert (reloaded(other).text, reloaded(ui).text) == (
        "Once upon my letters",
        "Once upon" + " a" * 11,
    )
    expect(ui.earlier()).to_have_text(["Once upon my letters"])


@pytest.mark.parametrize("seed", range(2))
def test_a_seeded_run_in_two_tabs_loses_no_typed_text(ui, new_ui, tiny_server, seed):
    pick, tabs = random.Random(seed), [ui.open(tiny_server), new_ui(beside=ui).open(tiny_server)]
    typed, streaming = [], set()
    actions = ["type"] * 4 + ["undo", "undo", "redo", "reload", "stream", "stream", "feed", "new"]
    for number in range(70):
        tab, action = pick.choice(tabs), pick.choice(actions)
        if action == "type":
            typed.append(f"w{number}x")
            tab.type_at_the_end(f" {typed[-1]}{pick.choice(['', '.'])}")
            assert typed[-1] in tab.text
        elif action in ("undo", "redo"):
            tab.story.press("Control+z" if action == "undo" else "Control+y")
        elif action == "reload":
            reloaded(tab)
        elif action == "new":
            tab.page.locator("#new").dispatch_event("click")
        elif action == "stream" and tab.button("Continue").is_enabled():
            tab.hold_stream()
            streaming.add(tab)
        for each in streaming:
            each.page.evaluate("window.held?.length && feed({ text: ' model' })")
    for tab in tabs:
        reloaded(tab)
    recoverable = ui.page.evaluate(RECOVERABLE)
    assert "model" in recoverable
    assert [word for word in typed if word not in recoverable] == []


def test_earlier_stories_are_kept_apart_from_the_undo_steps(ui, new_ui, tiny_server):
    ui.open(tiny_server).fill(Story="The first story.")
    other = new_ui(beside=ui).open(tiny_server)
    other.press("New")
    other.story.press_sequentially("a.b.c.d.e.f.g.h.i.j.k.l.m.n.")
    assert reloaded(ui).text == "The first story."
    reloaded(other).earlier().click()
    assert other.text == "The first story."
    expect(other.earlier()).to_have_text(["a.b.c.d.e.f.g.h.i.j.k.l.m.n."])
    other.page.once("dialog", lambda dialog: dialog.accept())
    other.press("Delete")
    expect(other.earlier()).to_have_count(0)


def test_a_story_that_is_typed_over_is_kept(ui, tiny_server):
    ui.open(tiny_server).fill(Story="A long story. " * 20)
    ui.story.press("Control+a")
    ui.page.keyboard.type("Oops")
    expect(reloaded(ui).earlier()).to_contain_text(["A long story."])


def test_redo_survives_a_reload(ui, tiny_server):
    ui.open(tiny_server).story.press_sequentially("One. Two")
    ui.story.press("Control+z")
    assert reloaded(ui).text == "One."
    ui.press("Redo")
    assert ui.text == "One. Two"


def test_a_full_storage_gives_up_undo_steps_and_no_story(ui, tiny_server):
    ui.open(tiny_server).fill(Story="x" * 20_000)
    ui.fill(Story="The first")
    ui.press("New")
    ui.page.evaluate("""() => {
        for (let size = 2 ** 22, at = 0; size > 64; ) {
            try { localStorage.setItem(`filler ${at++}`, "x".repeat(size)); } catch { size /= 2; }
        }
    }""")
    ui.fill(Story="y" * 5000)
    assert reloaded(ui).text == "y" * 5000
    expect(ui.earlier().filter(has_text="The first")).to_have_count(1)


def test_the_draft_that_release_0_2_stored_opens_whole(ui, tiny_server):
    stored = json.loads((ROOT / "tests/fixtures/v0.2/browser.json").read_text())
    ui.open(tiny_server).page.evaluate(
        "(stored) => { sessionStorage.clear(); Object.assign(localStorage, stored); }", stored
    )
    assert (reloaded(ui).text, ui.marked) == ("Once upon a time", [" upon a time"])
    expect(ui.field("Memory")).to_have_value("Ada")
    ui.press("Undo")
    assert reloaded(ui).text == "Once"
    expect(ui.earlier()).to_have_count(0)


def test_controls_keep_their_places(ui, tiny_server):
    ui.open(tiny_server).fill(Story="Ends in a space ")
    places = "(all) => all.map((each) => JSON.stringify(each.getBoundingClientRect()))"
    buttons = ui.page.locator(".tools button, .commands button")
    before, box = buttons.evaluate_all(places), ui.button("Copy text").bounding_box()
    for _ in range(2):
        ui.page.mouse.click(box["x"] + 2, box["y"] + 5)
        expect(ui.page.locator("#copy-text")).not_to_have_text("Copy text")
    ui.offer("a", "b", "c")
    assert (ui.text, buttons.evaluate_all(places)) == ("Ends in a space a", before)


@pytest.mark.parametrize("box", ["Memory", "Seed"])
def test_each_box_has_its_own_history(ui, tiny_server, box):
    ui.open(tiny_server).story.press_sequentially("One. Two.")
    ui.field(box).press_sequentially("123")
    for _ in range(6):
        ui.page.keyboard.press("Control+z")
    assert (ui.text, ui.field(box).input_value()) == ("One. Two.", "")


def test_the_seed_and_the_code_belong_to_the_passage_on_screen(ui, tiny_server):
    def check(text):
        fields = json.loads(
            re.search(r"-d '(.*)'", ui.snippet.text_content(), re.S)[1].replace("'\\''", "'")
        )
        assert passage(tiny_server, fields) == text
        expect(ui.page.locator("#reuse-seed")).to_have_text(f"Seed {fields['seed']}")

    ui.open(tiny_server).generate("Alternatives", Story="Once", Length=12, Seed=7, Memory="Ada")
    takes = ui.page.locator("#takes button")
    takes.nth(1).click()
    check(second := ui.marked[0])
    ui.field("Temperature").press("Control+a")
    ui.page.keyboard.type("1.5")
    assert ui.generate("Retry")["temperature"] == 1.5
    check(ui.marked[0])
    takes.nth(1).click()
    check(second)
    ui.story.press("Control+Home")
    ui.page.keyboard.type("Typed ")
    check(second)
    reloaded(ui)
    check(second)


def test_a_continuation_never_joins_another_version(ui, tiny_server):
    ui.open(tiny_server).offer("one", "two", "three")
    assert ui.hold_stream()["prefix"] == "one"
    ui.press("two")
    ui.feed(" follows one")
    expect(ui.status).to_have_text("Stopped.")
    assert ui.text == "two"


def test_cut_at_is_obeyed_at_the_first_token(ui, tiny_server):
    ui.open(tiny_server).fill(Story="Once", Cut_at=r"\n")
    ui.hold_stream()
    ui.finish("stop")
    expect(ui.status).to_contain_text("before any text")
    assert (ui.text, ui.page.evaluate("held.length")) == ("Once", 1)


def test_a_shutdown_during_alternatives_is_said(ui, tiny_server):
    ui.open(tiny_server).hold_stream("Alternatives")
    for number, reason in enumerate(["stop", "shutdown", "stop"]):
        ui.held(number)
        ui.feed("text", number)
        ui.finish(reason, number)
    expect(ui.status).to_contain_text("shutting down")
