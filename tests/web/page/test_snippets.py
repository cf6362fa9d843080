"""The request as code, tested by running it."""

import json
import shutil
import subprocess

import pytest
from playwright.sync_api import expect

from tests.support.server import wait_until
from tests.web.page.ui import KEY, as_prose, summary

AWKWARD = "it's \"$HOME\" `id` $(id) !! \\n \\ %s\n\t'' ${x} </script> <!-- é🌊\u2028"
READ_CLIPBOARD = "navigator.clipboard.readText()"

pytestmark = pytest.mark.slow


def run_curl(snippet, _page):
    if not shutil.which("curl"):
        pytest.skip("there is no `curl` on PATH")
    done = subprocess.run(["sh", "-c", snippet], capture_output=True, timeout=120, check=True)
    return json.loads(done.stdout)["text"]


def run_fetch(snippet, page):
    page.evaluate("() => { window.logged = new Promise((resolve) => (console.log = resolve)); }")
    page.evaluate("(html) => document.write(html)", f"<script type=module>{snippet}</script>")
    page.evaluate("document.close()")
    return page.evaluate(
        "Promise.race([logged, new Promise((_, fail) => setTimeout(fail, 60000, 'no text'))])"
    )


@pytest.mark.parametrize(("language", "run"), [("curl", run_curl), ("fetch", run_fetch)])
def test_a_snippet_gives_the_page_s_text(ui, browser, guarded_server, origins, language, run):
    ui.open(guarded_server).use_key(KEY)
    expect(ui.field("API key")).to_be_hidden()
    ui.generate(Story=AWKWARD, Length=20)
    ui.field(language).check()
    snippet = ui.snippet.text_content().replace("YOUR_KEY", KEY)
    with browser.new_page() as elsewhere:
        elsewhere.goto(origins["allowed"])
        assert AWKWARD + as_prose(run(snippet, elsewhere)) == ui.text


def test_the_code_and_the_text_can_be_copied(new_ui, tiny_server):
    ui = new_ui(permissions=["clipboard-read", "clipboard-write"]).open(tiny_server)
    ui.answer_with({"text": "Two\n lines"}, summary())
    ui.generate()
    ui.field("curl").check()
    for name, text in (("text", "Two\n lines"), ("code", ui.snippet.text_content())):
        ui.button(f"Copy {name}").click()
        wait_until(lambda text=text: ui.page.evaluate(READ_CLIPBOARD) == text)
