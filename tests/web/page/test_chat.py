"""A conversation with a chat model, in both browsers."""

import pytest
from playwright.sync_api import expect

from tests.web.page.ui import BOTH_BROWSERS, MARKUP

pytestmark = [pytest.mark.slow, BOTH_BROWSERS]


def said(ui):
    return ui.page.locator("#turns p[dir]")


def test_turns_go_to_the_chat_route_and_outlive_a_reload(ui, chat_server):
    ui.open(chat_server).generate("Send", Message=MARKUP, Memory="Be brief")
    sent = ui.generate("Send", Message="More")
    assert [turn["role"] for turn in sent["messages"]] == ["system", "user", "assistant", "user"]
    reply = chat_server.post("/v1/chat/completions", json=sent | {"stream": False}).json()
    ui.field("Message").press_sequentially("Unsent")
    ui.page.reload()
    ui.loaded()
    assert said(ui).all_text_contents()[::2] == [MARKUP, "More"]
    assert said(ui).last.text_content() == reply["choices"][0]["message"]["content"]
    expect(ui.field("Message")).to_have_value("Unsent")
    expect(ui.snippet).to_contain_text(f'"seed": {sent["seed"]}')
    assert ui.generate("Retry")["messages"] == sent["messages"]
    ui.press("New")
    expect(said(ui)).to_have_count(0)
    ui.earlier().click()
    expect(said(ui)).to_have_count(4)


@pytest.mark.parametrize("ending", ["Escape", "lost", "too long"])
def test_a_message_that_gets_no_reply_goes_back_into_its_box(ui, chat_server, ending):
    text = "long " * 200 if ending == "too long" else "Hello"
    ui.open(chat_server).fill(Message=text)
    if ending == "too long":
        ui.field("Message").press("Enter")
        expect(ui.problem).to_be_visible()
    else:
        ui.hold_stream("Send")
        ui.field("Message").press_sequentially("and")
        ui.page.keyboard.press("Escape") if ending == "Escape" else ui.page.evaluate(
            "held[0].stream.close()"
        )
        text += "\nand"
    expect(ui.field("Message")).to_have_value(text)
    expect(said(ui)).to_have_count(0)


def test_a_chat_model_can_write_too_and_each_page_keeps_its_text(ui, chat_server):
    ui.open(chat_server).fill(Message="Unsent")
    ui.page.get_by_role("radio", name="Write").check()
    assert ui.generate(Story="Once")["prefix"] == "Once"
    ui.page.get_by_role("radio", name="Chat").check()
    expect(ui.field("Message")).to_have_value("Unsent")
