"""The page as a user works it."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.server import wait_until

KEY = "key-for-the-tests"
ACCENTED_KEY = "clé-for-the-tests"
RATE_LIMITED_KEY = "key-that-runs-out"
ENDLESS = 60_000  # tokens; the slow model is still writing when a test has finished
MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script><b>&amp;</b>'

PLAIN_HOST = "writer"  # It is not localhost, so a browser treats it as any site without HTTPS.
BOTH_BROWSERS = pytest.mark.parametrize(
    "engine", ["browser", "firefox"], ids=["chromium", "firefox"], indirect=True
)

RECORDER = """{
    const real = fetch;
    window.sent = [];
    window.fetch = (url, options) => {
        if (options?.body) sent.push(JSON.parse(options.body));
        return real(url, options);
    };
}"""
# Gives each generation a stream that the test feeds, by `feed(event, number)`.
HELD_STREAMS = """() => {
    window.real ??= fetch;
    window.held = [];
    window.feed = (event, number = -1) =>
        held.at(number).stream.enqueue(`data: ${event ? JSON.stringify(event) : "[DONE]"}\\n\\n`);
    window.fetch = async (url, options) => {
        if (options.method !== "POST") return real(url, options);
        const start = (stream) => held.push({ stream, fields: JSON.parse(options.body) });
        const body = new ReadableStream({ start }).pipeThrough(new TextEncoderStream());
        return new Response(body, { headers: { "Content-Type": "text/event-stream" } });
    };
}"""


class Ui:
    def __init__(self, page):
        self.page = page
        self.by_keyboard = False
        self.story, self.status = page.locator("#story"), page.get_by_role("status")
        self.notice, self.snippet = page.locator("#alerts"), page.locator("#snippet")
        self.item, self.problem = page.locator("#item"), page.locator("#problem")
        page.add_init_script(RECORDER)

    @property
    def requests(self):
        """The fields of each generation since the page was loaded."""
        return self.page.evaluate("sent")

    def open(self, server, rest=""):
        self.page.goto(server.url + "/ui" + rest)
        return self.loaded()

    def loaded(self):
        self.page.locator("[data-model], #key:visible").first.wait_for()
        return self

    def pick(self, model):
        self.field("Model").select_option(model)
        self.page.locator(f"[data-model='{model}']").wait_for()
        return self

    def field(self, label):
        """Unfolded, if it was folded away."""
        field = self.page.get_by_label(label).first
        for summary in field.locator("xpath=ancestor::details[not(@open)]/summary").all():
            self._operate(summary)
        return field

    def button(self, name):
        return self.page.get_by_role("button", name=name).first

    def press(self, name):
        self._operate(self.button(name))

    def _operate(self, control):
        if self.by_keyboard:
            control.press("Enter")
        else:
            control.click()

    def fill(self, **values):
        """By label, with underscores for its spaces."""
        for label, value in values.items():
            self.field(label.replace("_", " ")).fill(str(value))

    def type_at_the_end(self, text):
        self.story.press("Control+End")
        self.page.keyboard.type(text)

    def use_key(self, key):
        self.field("API key").fill(key)
        self.field("API key").press("Enter")

    def start(self, button="Continue", **values):
        """The fields that were sent. Nothing is cut, since a random model ends at random."""
        if self.story.is_visible():
            self.fill(Cut_at="")
            self.field("Finish the sentence").uncheck()
        self.fill(**values)
        before = len(self.requests)
        self.press(button)
        return wait_until(lambda: self.requests[before:])[0]

    def generate(self, button="Continue", **values):
        fields = self.start(button, **values)
        self.settle()
        expect(self.page.locator("#tokens")).to_contain_text("token")
        return fields

    def settle(self):
        expect(self.item).to_have_attribute("aria-busy", "false")

    @property
    def text(self):
        return self.story.input_value()

    @property
    def marked(self):
        return self.page.locator("mark").all_text_contents()

    def wait_for_text_longer_than(self, characters):
        self.story.evaluate(
            """async (story, characters) => {
                while (story.value.length <= characters) {
                    if (story.parentElement.ariaBusy === "false") throw new Error("it is over");
                    await new Promise(requestAnimationFrame);
                }
            }""",
            characters,
        )

    def answer_with(self, *events, end="data: [DONE]\n\n", times=None):
        """Stands in for the server, for the streams that a random model cannot be made to give."""
        body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + end
        self.page.route(
            "**/generate",
            lambda route: route.fulfill(content_type="text/event-stream", body=body),
            times=times,
        )

    def write(self, text, button="Continue"):
        """Has the model write exactly this."""
        self.answer_with({"text": text}, summary(), times=1)
        return self.generate(button)

    def hold_stream(self, button="Continue"):
        """The fields that were sent."""
        self.page.evaluate(HELD_STREAMS)
        self.press(button)
        return self.held(0)

    def held(self, number):
        return wait_until(lambda: self.page.evaluate("(n) => held[n]?.fields", number))

    def feed(self, text, number=-1):
        self.page.evaluate("([text, number]) => feed({ text }, number)", [text, number])

    def finish(self, reason="length", number=-1):
        self.page.evaluate("([e, n]) => { feed(e, n); feed(null, n); }", [summary(reason), number])

    def offer(self, *texts, button="Alternatives"):
        """Has the model write exactly these takes. Gives the fields of their requests."""
        self.hold_stream(button)
        for number, text in enumerate(texts):
            self.held(number)
            self.feed(text, number)
            self.finish(number=number)
        self.settle()
        return [self.held(number) for number in range(len(texts))]

    def earlier(self):
        """The titles of the stories that are not on screen."""
        if (
            not self.page.locator("#shelf").is_visible()
            and not self.page.locator("#earlier[open]").count()
        ):
            self.page.get_by_text("Earlier", exact=True).click()
        return self.page.locator("#shelf .open")


def summary(reason="length", tokens=100):
    return {"text": "", "finish_reason": reason, "seed": 1, "usage": {"completion_tokens": tokens}}


def passage(server, fields):
    """What the API gives for a request of the editor's."""
    return as_prose(server.generate(**fields | {"stream": False})["text"])


def as_prose(text):
    return text.replace("<|endoftext|>", "\n\n").replace("\r\n", "\n").replace("\r", "\n")
