"""Other people's pages, which call the API straight from the browser."""

import pytest

from tests.web.page.ui import KEY

CALL = """async ([url, fields, key]) => {
    const headers = { "Content-Type": "application/json" };
    if (key) headers.Authorization = `Bearer ${key}`;
    try {
        const request = { method: "POST", headers, body: JSON.stringify(fields) };
        const response = await fetch(url, request);
        const body = fields.stream ? await response.text() : await response.json();
        return { status: response.status, body };
    } catch (error) {
        return { blocked: error.name };
    }
}"""

pytestmark = pytest.mark.slow


@pytest.fixture
def call(browser, origins):
    def call_from(origin, server, key=None, **fields):
        page.goto(origins[origin])
        return page.evaluate(CALL, [server.url + "/generate", {"length": 5} | fields, key])

    with browser.new_page() as page:
        yield call_from


def test_any_origin_reads_a_reply_a_stream_and_an_error_by_default(call, tiny_server):
    assert call("stranger", tiny_server, seed=1)["body"] == tiny_server.generate(length=5, seed=1)
    assert call("stranger", tiny_server, stream=True)["body"].endswith("data: [DONE]\n\n")
    refused = call("stranger", tiny_server, temperature=-1)
    assert (refused["status"], refused["body"]["error"]["param"]) == (400, "temperature")


def test_an_allowed_origin_reads_a_reply_and_errors(call, guarded_server):
    assert call("allowed", guarded_server, KEY, prefix="Hello")["body"]["text"].startswith("Hello")
    assert call("allowed", guarded_server, KEY, top_p=2)["body"]["error"]["param"] == "top_p"
    assert call("allowed", guarded_server)["body"]["error"]["code"] == "invalid_api_key"


def test_another_origin_reads_nothing_even_with_a_key(call, guarded_server):
    assert call("stranger", guarded_server, KEY) == {"blocked": "TypeError"}
