"""The model picker, and templates' fields."""

import pytest
from playwright.sync_api import expect

from tests.web.page.ui import passage

pytestmark = pytest.mark.slow

ENDING_SEED = 10  # With many others, the random model runs past the length and makes no item.


def pick(ui, server, model):
    ui.open(server, "?developer").pick(model)


def test_one_model_needs_no_picker(ui, tiny_server):
    assert "model" not in ui.open(tiny_server).start()
    expect(ui.field("Model")).to_be_hidden()


def test_one_of_a_thousand_models_is_found_by_typing(ui, many_server):
    picker = ui.open(many_server).field("Model")
    expect(picker.locator("option")).to_have_count(1000)
    expect(picker).to_have_value("slow")
    picker.press_sequentially("tr")
    expect(picker).to_have_value("trading-cards")

    ui.pick("tiny-900")
    sent = ui.generate(Length=500, Seed=3)
    assert sent["model"] == "tiny-900"
    assert ui.text == passage(many_server, sent)
    expect(ui.page.locator("#facts")).to_contain_text("tiny-900")


def test_a_template_s_fields_take_the_place_of_the_prompt(ui, many_server):
    ui.open(many_server, "?developer").fill(Story="Kept for later")
    ui.pick("trading-cards")
    expect(ui.story).to_be_hidden()
    expect(ui.field("Type")).to_have_value("Creature")
    expect(ui.field("Length")).to_have_value("120")

    ui.button("Make one").click()
    expect(ui.field("Card name")).to_be_focused()  # it is required
    ui.field("Type").select_option("Spell")
    sent = ui.generate("Make one", Card_name="Harbour {Witch}", Seed=ENDING_SEED)
    assert (sent["name"], sent["type"], "prefix" in sent) == ("Harbour {Witch}", "Spell", False)
    assert ui.item.inner_text().startswith("Harbour {Witch} (Spell):")

    ui.pick("slow")
    sent = ui.generate(Length=500)
    assert (sent["prefix"], "name" in sent) == ("Kept for later", False)


def test_a_refused_value_is_shown_at_its_field(ui, many_server):
    pick(ui, many_server, "reddit-titles")
    expect(ui.field("Subreddit")).to_have_attribute("placeholder", "askreddit")
    ui.start("Make one", Subreddit="legaladvice", Opening_words="Why")
    expect(ui.problem).to_contain_text("not available here")
    expect(ui.field("Subreddit")).to_be_focused()
    ui.generate("Make one", Subreddit="askscience", Seed=ENDING_SEED)
    assert ui.item.inner_text().startswith("Why")
    expect(ui.page.locator("[aria-invalid]")).to_have_count(0)


def test_a_template_may_set_rules_for_the_prompt_and_its_words_stay_text(ui, many_server):
    pick(ui, many_server, "verse")
    ui.button("Make one").click()
    expect(ui.field("First line")).to_be_focused()
    ui.field("<b>Mood</b>").select_option(label="<i>calm</i>")
    sent = ui.generate("Make one", First_line="The sea")
    assert (sent["prefix"], sent["mood"]) == ("The sea", "<i>calm</i>")
