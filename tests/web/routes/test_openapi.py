import functools
import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis_jsonschema import from_schema

from gpt2run.web.routes.openapi import document
from tests.support.damage import any_json
from tests.support.events import events_of

POSTS = [path for path, methods in document()["paths"].items() if "post" in methods]


def schema_of(content):
    return content["application/json"]["schema"] | {"components": document()["components"]}


@functools.cache
def bodies(path):
    """A few fields at a time, so that many requests get past validation."""
    reference = schema_of(document()["paths"][path]["post"]["requestBody"]["content"])["$ref"]
    fields = document()["components"]["schemas"][reference.rpartition("/")[2]]["properties"]
    values = {
        n: from_schema(s | {"components": document()["components"]}) for n, s in fields.items()
    }
    names = st.lists(st.sampled_from(list(fields)), max_size=4)
    return names.flatmap(
        lambda chosen: st.fixed_dictionaries(
            {n: st.one_of(values[n], values[n], any_json) for n in chosen}
        )
    )


@pytest.mark.parametrize("path", POSTS)
@settings(max_examples=150)
@given(st.data())
def test_requests_from_the_document_get_a_documented_reply_and_no_5xx(tiny_server, path, data):
    reply = tiny_server.post(path, data=json.dumps(data.draw(bodies(path))))
    assert reply.status_code < 500, reply.text
    if "event-stream" in reply.headers["Content-Type"]:
        assert all("error" not in event for event in events_of(reply))
    else:
        responses = document()["paths"][path]["post"]["responses"]
        described = responses.get(str(reply.status_code), responses["default"])
        jsonschema.validate(reply.json(), schema_of(described["content"]))


def test_the_served_document_lists_routes_that_answer(tiny_server):
    served = tiny_server.get("/openapi.json").json()
    assert served == document()
    assert served["components"]["schemas"]["CompletionRequest"]["properties"]["n"]["maximum"] == 128
    replies = {path: tiny_server.get(path) for path, ops in served["paths"].items() if "get" in ops}
    for path in ("/items", "/items/random"):  # This server has none.
        assert "names no [page] items" in replies.pop(path).text
    assert all(reply.ok for reply in replies.values())
