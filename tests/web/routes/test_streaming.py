"""Streamed equals whole. The tiny model writes random bytes, which split characters freely."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.events import events_of
from tests.support.server import Server, wait_until

seeds, prefixes = st.integers(0, 999), st.text("a\né😀", max_size=4)


def some_of(text, data):
    start = data.draw(st.integers(0, len(text)))
    return text[start : start + data.draw(st.integers(1, 3))] + data.draw(
        st.sampled_from(["", "§"])
    )


@settings(max_examples=60)
@given(seeds, prefixes, st.booleans(), st.data())
def test_generate(tiny_server, seed, prefix, include, data):
    fields = {
        "seed": seed,
        "prefix": prefix,
        "include_prefix": include,
        "length": 40,
        "nsamples": 2,
    }
    fields["truncate"] = some_of(tiny_server.generate(**fields)["text"], data)
    whole = tiny_server.generate(**fields)
    events = events_of(tiny_server.post("/generate", json=fields | {"stream": True}))
    texts = ["".join(e["text"] for e in events if e["index"] == index) for index in (0, 1)]
    del events[-1]["index"]
    assert events[-1] | {"text": texts[0], "texts": texts} == whole


@settings(max_examples=60)
@given(seeds, prefixes, st.booleans(), st.data())
def test_completions(tiny_server, seed, prompt, echo, data):
    fields = {"seed": seed, "prompt": [prompt, "b"], "echo": echo, "max_tokens": 30, "logprobs": 1}
    text = tiny_server.post("/v1/completions", json=fields).json()["choices"][0]["text"]
    fields["stop"] = [some_of(text, data) for _ in range(2)]
    whole = tiny_server.post("/v1/completions", json=fields).json()
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, totals = events_of(tiny_server.post("/v1/completions", json=fields | options))
    assert (totals["choices"], totals["usage"]) == ([], whole["usage"])
    for choice in whole["choices"]:
        parts = [c for chunk in chunks for c in chunk["choices"] if c["index"] == choice["index"]]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert [p["finish_reason"] for p in parts] == [None] * len(parts[1:]) + [
            choice["finish_reason"]
        ]
        for name, values in choice["logprobs"].items():
            assert [value for part in parts for value in part["logprobs"][name]] == values


def test_bad_input_is_refused_before_any_stream_starts(tiny_server):
    reply = tiny_server.post("/", data='{"stream": true, "prefix": "\\ud83d"}')
    assert (reply.status_code, reply.headers["Content-Type"]) == (400, "application/json")


def test_text_is_the_same_in_an_ascii_locale(tiny_server, tiny_model):
    fields = {"prefix": "é😀", "length": 80, "temperature": 5, "seed": 1}
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    with Server(model=tiny_model, env=ascii_only, log_prompts=True) as server:
        events = events_of(server.post("/", json=fields | {"stream": True}))
        assert "".join(event["text"] for event in events) == tiny_server.generate(**fields)["text"]
        wait_until(lambda: "prompt=" in server.log)
        assert "Traceback" not in server.log
