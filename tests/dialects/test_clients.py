"""Well-known clients on their defaults, and requests that the real model once got wrong."""

import json
import re
from pathlib import Path

import pytest
from huggingface_hub import InferenceClient

from gpt2run.sampling import SAMPLING_FIELDS
from tests.support.reference import run_python
from tests.support.server import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("loopback_only")]

HI = [{"role": "user", "content": "hi"}]
CASES = (Path(__file__).parents[1] / "fixtures/requests.jsonl").read_text("utf-8").splitlines()


def text_of(reply):
    choice = reply["choices"][0]
    return choice["text"] if "text" in choice else choice["message"]["content"]


RIGHT = {
    "digits": lambda r: re.fullmatch("Call me on [0-9]{3}-[0-9]{4}", r.json()["text"]),
    "json-strings": lambda r: re.match(r'\{"brand": ?"[^"]*[A-Za-z]', text_of(r.json())),
    "ban-unspaced": lambda r: text_of(r.json()) and "猫" not in text_of(r.json()),
    "ban-asterisk": lambda r: text_of(r.json()) and "*" not in text_of(r.json()),
    "ban-turkish": lambda r: text_of(r.json()) and "AYI" not in text_of(r.json()).split(),
    "ignored-constraint": lambda r: r.status_code == 400 and "`regex`" in r.text,
    "continue": lambda r: text_of(r.json()).startswith(" Francisco"),
    "hf-defaults": lambda r: r.json()[0]["generated_text"],
    "hf-route": lambda r: r.text.count("data: ") == 3 and '"generated_text":"' in r.text,
    "hf-dialogue": lambda r: r.json()["conversation"]["past_user_inputs"] == ["Good morning"],
    "tools": lambda r: r.json()["usage"]["completion_tokens"] > 0,
    "anchors": lambda r: r.json()["text"] in ("Go up", "Go down"),
}


@pytest.mark.parametrize("case", [*map(json.loads, CASES)], ids=lambda case: case["kind"])
def test_a_request_gets_its_right_result(real_server, case):
    reply = real_server.post(case["path"], json=case["body"] | {"seed": 1})
    assert RIGHT[case["kind"]](reply), f"{case['right']} Got {reply.text}"


def test_a_stop_string_cannot_complete_a_banned_word(real_server):
    shared = {"stop": ["k"], "bad_words": ["York"]}
    parameters = shared | {"details": True, "top_n_tokens": 5}
    replies = [
        real_server.post("/generate", json={"inputs": "I live in New", "parameters": parameters}),
        real_server.post(
            "/v1/completions",
            json=shared | {"prompt": "I live in New", "temperature": 0, "logprobs": 5},
        ),
    ]
    assert [(r.ok, re.findall(r"York\b", r.text)) for r in replies] == [(True, [])] * 2


def test_a_token_that_a_stop_cuts_short_does_not_give_its_id_away(real_server):
    parameters = {"stop": ["Yo"], "details": True, "top_n_tokens": 1}
    body = {"inputs": "I live in New", "parameters": parameters}
    details = real_server.post("/generate", json=body).json()["details"]
    ids = [details["tokens"][0]["id"], details["top_tokens"][0][0]["id"]]
    assert real_server.post("/detokenize", json={"tokens": ids}).json()["prompt"] == " Yo Yo"


def test_langchains_endpoint(tiny_server):
    from langchain_huggingface import HuggingFaceEndpoint

    # Its default length is four times the tiny model's context.
    model = HuggingFaceEndpoint(endpoint_url=tiny_server.url, max_new_tokens=20, seed=1)
    fields = {"temperature": 0.8, "top_p": 0.95, "typical_p": 0.95, "max_tokens": 20, "seed": 1}
    expected = text_of(tiny_server.post("/v1/completions", json=fields | {"prompt": "a"}).json())
    assert model.invoke("a") == "".join(model.stream("a")) == expected != ""


def test_langchains_endpoint_with_no_option_at_all(real_server):
    from langchain_huggingface import HuggingFaceEndpoint

    assert HuggingFaceEndpoint(endpoint_url=real_server.url).invoke("The tide", stop=["e"])


def test_inference_clients_chat_formats_and_info(tiny_server):
    client = InferenceClient(tiny_server.url, token="none")
    for wanted, expected in (
        ({"type": "json_object", "value": {"enum": ["up"]}}, '"up"'),
        ({"type": "json", "value": {"enum": [1]}}, "1"),
        ({"type": "regex", "value": "ab{2}"}, "abb"),
    ):
        reply = client.chat_completion(HI, response_format=wanted)
        assert reply.choices[0].message.content == expected
    client = InferenceClient(tiny_server.url, token="none", provider="hf-inference")
    assert client.get_endpoint_info()["max_total_tokens"] == 128


_TEXT_GENERATION = """
import json, sys
from text_generation import Client
client, options = Client(sys.argv[1]), {"temperature": 1.5, "seed": 1}
whole = client.generate("a", **options)
streamed = "".join(each.token.text for each in client.generate_stream("a", **options))
print(json.dumps([whole.generated_text, streamed, client.generate("a").generated_text]))
"""


def test_tgis_own_client(tiny_server):
    python = ROOT / ".venv-tgi-client/bin/python"
    if not python.exists():
        pytest.skip("`make reference` installs TGI's client")
    found = json.loads(run_python(python, _TEXT_GENERATION, tiny_server.url, no_proxy="*"))
    fields = {"prompt": "a", "max_tokens": 20, "seed": 1}
    sampled, greedy = (
        text_of(tiny_server.post("/v1/completions", json=fields | {"temperature": each}).json())
        for each in (1.5, 0)
    )
    assert found == [sampled, sampled, greedy] and sampled != greedy


def test_tgis_other_routes_and_a_dialogue(tiny_server):
    tokens = tiny_server.post("/tokenize", json={"inputs": "é the"}).json()
    assert [(t["text"], t["start"], t["stop"]) for t in tokens] == [("é", 0, 1), (" the", 1, 5)]
    body = {"inputs": "a", "parameters": {"seed": 1}}
    assert (
        tiny_server.post("/models/x/y", json=body).json() == tiny_server.post("/", json=body).json()
    )
    inputs = {"text": "so", "past_user_inputs": ["hi"], "generated_responses": ["ho"]}
    reply = tiny_server.post(
        "/", json={"inputs": inputs, "parameters": {"do_sample": False}}
    ).json()
    messages = [*HI, {"role": "assistant", "content": "ho"}, {"role": "user", "content": "so"}]
    same = {"messages": messages, "temperature": 0, "max_tokens": 50}
    answer = text_of(tiny_server.post("/v1/chat/completions", json=same).json())
    history = {"past_user_inputs": ["hi", "so"], "generated_responses": ["ho", answer]}
    assert reply == {"generated_text": answer, "conversation": history}


def test_a_repeated_query_key_is_a_list(tiny_server):
    query = {"regex": "[abc]", "bad_words": ["a", "b"], "nsamples": 9}
    assert tiny_server.get("/", params=query).json()["texts"] == ["c"] * 9


@pytest.mark.parametrize(
    ("path", "field", "value", "hint"),
    [
        ("/generate", "max_tokens", 5, "`length`"),
        ("/generate", "echo", False, "`include_prefix`"),
        ("/generate", "n", 2, "`nsamples`"),
        ("/generate", "rep_pen", 1.2, "`repetition_penalty`"),
        ("/v1/completions", "length", 5, "`max_tokens`"),
        ("/v1/completions", "guided_json", {"type": "object"}, "`response_format`"),
        ("/v1/completions", "mirostat", 2, "leave it out"),
        ("/v1/completions", "do_sample", False, "`temperature`"),
    ],
)
def test_a_field_of_another_route_or_server_is_refused_by_name(
    tiny_server, path, field, value, hint
):
    error = tiny_server.post(path, json={field: value}).json()["error"]
    assert (error["param"], hint in error["message"]) == (field, True)


def test_fields_that_ask_for_nothing_are_ignored(tiny_server):
    neutral = {"n": 1, "mirostat": 0, "grammar": "", "rep_pen": 1.0, "user": "u", "cache_prompt": 1}
    assert tiny_server.generate(seed=1, **neutral) == tiny_server.generate(seed=1)


@pytest.mark.parametrize("name", SAMPLING_FIELDS)
def test_every_sampling_field_has_the_same_effect_in_every_dialect(tiny_server, name):
    field = SAMPLING_FIELDS[name]
    given = {"temperature": 0.7, "seed": 5} | {name: 1 if field.kind is int else 0.3}
    if name.endswith("_penalty"):
        given[name] = 2
    prompt, plain = "User: hi\nAssistant:", {"temperature": 0.7, "seed": 5}
    shared = {"regex": "[a-z]{30}"}

    def generated(fields):
        asked = fields | shared | {"prefix": prompt, "length": 25, "include_prefix": False}
        return tiny_server.generate(**asked)["text"]

    openai = given | shared | {"max_tokens": 25}
    parameters = given | shared | {"max_new_tokens": 25}
    hugging_face = tiny_server.post("/generate", json={"inputs": prompt, "parameters": parameters})
    texts = {
        text_of(tiny_server.post("/v1/completions", json=openai | {"prompt": prompt}).json()),
        text_of(tiny_server.post("/v1/chat/completions", json=openai | {"messages": HI}).json()),
        hugging_face.json()["generated_text"],
    }
    assert texts == {generated(given)} != {generated(plain)}
