"""The page as a user works it."""

import json

from playwright.sync_api import expect

KEY = "key-for-the-tests"
ACCENTED_KEY = "clé-for-the-tests"
RATE_LIMITED_KEY = "key-that-runs-out"
ENDLESS = 60_000  # tokens; the slow model is still writing when a test has finished


class Ui:
    def __init__(self, page):
        self.page = page
        self.output, self.status = page.locator("#output"), page.get_by_role("status")
        self.notice, self.snippet = page.get_by_role("alert"), page.locator("#snippet")

    def open(self, server):
        with self.page.expect_response("**/v1/models"):
            self.page.goto(server.url + "/ui")
        self.page.locator("#model option, #key:visible").first.wait_for(state="attached")
        return self

    def field(self, label):
        return self.page.get_by_label(label).first

    def button(self, name):
        return self.page.get_by_role("button", name=name)

    def fill(self, **values):
        """By label, with underscores for its spaces."""
        for label, value in values.items():
            self.field(label.replace("_", " ")).fill(str(value))

    def use_key(self, key):
        self.field("API key").fill(key)
        self.field("API key").press("Enter")

    def start(self, **values):
        """The fields that were sent. Nothing is cut, since a random model ends at random."""
        self.fill(**{"Cut_at": ""} | values)
        with self.page.expect_request("**/generate") as sent:
            self.button("Generate").click()
        return sent.value.post_data_json

    def generate(self, **values):
        fields = self.start(**values)
        expect(self.status).to_contain_text("Reached")
        expect(self.output).to_have_attribute("aria-busy", "false")
        return fields

    @property
    def text(self):
        return self.output.text_content()

    def wait_for_text_longer_than(self, characters):
        self.output.evaluate(
            """async (output, characters) => {
                while (output.textContent.length <= characters) {
                    if (output.ariaBusy === "false") throw new Error("the generation is over");
                    await new Promise(requestAnimationFrame);
                }
            }""",
            characters,
        )

    def answer_with(self, *events, end="data: [DONE]\n\n"):
        """Stands in for the server, for the streams that a random model cannot be made to give."""
        body = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + end
        self.page.route(
            "**/generate", lambda route: route.fulfill(content_type="text/event-stream", body=body)
        )


def summary(reason="length", tokens=100):
    return {"text": "", "finish_reason": reason, "seed": 1, "usage": {"completion_tokens": tokens}}
