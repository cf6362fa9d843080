"""One text that the writer and the model share, of which nothing is lost."""

import pytest
from playwright.sync_api import expect

from tests.support.server import wait_until
from tests.web.page.ui import summary

BELOW_THE_VIEW = "(paper) => paper.scrollHeight - paper.scrollTop - paper.clientHeight"
FIRST_LINE_PX = 40

pytestmark = pytest.mark.slow


@pytest.fixture
def editor(either_ui, tiny_server):
    """With a word of the writer's and two of the model's."""
    either_ui.open(tiny_server).story.press_sequentially("Once")
    either_ui.write(" upon a")
    return either_ui


def test_edits_and_passages_both_stay_and_undo_goes_through_them(editor):
    editor.story.press("Control+End")
    for key in ("ArrowLeft", "ArrowLeft", "!"):
        editor.page.keyboard.press(key)
    editor.type_at_the_end(" dark")
    assert editor.write(" time")["prefix"] == "Once upon! a dark"
    assert editor.marked == [" upon", " a", " time"]

    for text in ("Once upon! a dark", "Once upon! a", "Once upon a", "Once", ""):
        editor.story.press("Control+z")
        assert editor.text == text
    editor.press("Redo")
    editor.story.press("Control+Shift+z")
    assert (editor.text, editor.marked) == ("Once upon a", [" upon a"])


def test_typing_that_was_undone_outlives_a_new_passage(editor):
    editor.type_at_the_end(" dark")
    editor.press("Undo")
    editor.write(" time")
    editor.press("Undo")
    editor.press("Undo")
    assert editor.text == "Once upon a dark"


@pytest.mark.parametrize(
    ("button", "key"),
    [("Continue", "Enter"), ("Retry", "Control+Enter"), ("Stop", "Control+Enter")],
)
def test_the_same_key_again_adds_a_passage_and_keeps_a_focus(ui, tiny_server, button, key):
    ui.open(tiny_server).answer_with({"text": " on"}, summary())
    ui.button(button).focus()
    for passages in (1, 2):
        ui.page.keyboard.press(key)
        expect(ui.story).to_have_value(" on" * passages)
        ui.settle()
        expect(ui.page.locator("button:focus")).to_be_visible()


def test_retry_replaces_only_an_untouched_passage_and_keeps_the_old_one(editor):
    assert editor.write(" more", "Retry")["prefix"] == "Once"
    assert editor.text == "Once more"
    editor.press("upon a")
    assert editor.text == "Once upon a"
    editor.type_at_the_end(" time")
    expect(editor.button("Retry")).to_be_disabled()
    editor.button("Retry").press("Enter")
    assert (editor.text, len(editor.requests)) == ("Once upon a time", 2)


def test_one_of_a_few_alternatives_is_chosen(editor):
    sent = editor.offer(" time", " hill", " whim")
    assert len({fields["seed"] for fields in sent}) == 3
    assert editor.text == "Once upon a time"
    editor.press("whim")
    assert editor.text == "Once upon a whim"
    expect(editor.button("whim")).to_have_attribute("aria-pressed", "true")


def test_a_small_server_gives_fewer_alternatives(ui, many_server):
    ui.open(many_server).start("Alternatives", Length=3000)
    ui.settle()
    expect(ui.page.locator("#takes button")).to_have_count(2)
    expect(ui.notice).to_be_hidden()


def test_it_goes_on_after_the_model_has_ended_the_text(editor):
    editor.answer_with({"text": "<|endof"}, {"text": "text|>Next day"}, summary())
    editor.answer_with(summary("stop", 1), times=1)
    editor.generate(Cut_at="<|endoftext|>")
    assert editor.text == "Once upon a\n\nNext day"
    assert "truncate" not in editor.requests[-1]


def test_the_view_follows_unless_the_reader_has_scrolled_away(either_ui, tiny_server):
    ui, paper = either_ui, either_ui.page.locator("#paper")
    ui.open(tiny_server).fill(Story="line\n" * 80)
    ui.hold_stream()
    ui.feed("new\n" * 40)
    expect(ui.status).to_have_text("Writing…")
    assert paper.evaluate(BELOW_THE_VIEW) < 2
    if ui.by_keyboard:
        ui.story.press("Control+Home")
    else:
        paper.hover()
        ui.page.mouse.wheel(0, -10_000)
    wait_until(lambda: paper.evaluate("(paper) => paper.scrollTop") < FIRST_LINE_PX)
    ui.feed("last")
    expect(ui.page.locator("mark")).to_contain_text("last")
    assert paper.evaluate("(paper) => paper.scrollTop") < FIRST_LINE_PX
    assert ui.story.evaluate("(story) => story.scrollHeight <= story.clientHeight")


def test_typing_takes_over_from_the_model(ui, tiny_server):
    ui.open(tiny_server).hold_stream()
    ui.feed("Its words")
    expect(ui.story).to_have_value("Its words")
    ui.type_at_the_end(", mine")
    ui.feed(" too late")
    expect(ui.status).to_have_text("Stopped.")
    assert (ui.text, ui.marked) == ("Its words, mine", ["Its words"])


def test_the_draft_survives_a_reload_and_back_and_new_keeps_it(editor, tiny_server):
    editor.fill(Memory="Ada")
    editor.page.reload()
    assert (editor.loaded().text, editor.marked) == ("Once upon a", [" upon a"])
    expect(editor.field("Memory")).to_have_value("Ada")
    editor.press("New")
    editor.page.goto(tiny_server.url + "/health")
    editor.page.go_back()
    assert editor.loaded().text == ""
    editor.earlier().click()
    assert editor.text == "Once upon a"
    expect(editor.field("Memory")).to_have_value("Ada")


def test_a_draft_that_cannot_be_saved_says_so(ui, tiny_server):
    ui.page.add_init_script("Storage.prototype.setItem = () => { throw new Error('full'); }")
    ui.open(tiny_server).fill(Story="Once")
    expect(ui.page.get_by_text("cannot save the draft")).to_be_visible()


def test_the_story_is_downloaded(editor):
    with editor.page.expect_download() as download:
        editor.press("Download")
    assert download.value.path().read_text() == "Once upon a"
