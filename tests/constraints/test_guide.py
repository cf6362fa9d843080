"""Patterns, bans, copy limits and long texts, through real gunicorn on both paths."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpt2run
from gpt2run.models.bundle.reader import read_manifest
from gpt2run.models.bundle.writer import add_file
from gpt2run.text.corpus_index import index_corpus
from tests.support.server import GPT2RUN, ROOT, Server
from tests.support.server import gpt2run as command

WORDS = r"[ab]{1,2}( [ab]{1,2}){5}"


@pytest.fixture(scope="module", params=["int8", pytest.param("float32", marks=pytest.mark.slow)])
def server(request, tiny_bundles):
    with Server(model=tiny_bundles[request.param]) as server:
        yield server


def streamed(server, **fields):
    lines = server.post("/", json=fields | {"stream": True}).text.split("\n\n")
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    return "".join(event["text"] for event in events), events[-1]


def test_a_text_matches_its_pattern_and_gives_its_groups(server):
    pattern = r"^(?P<name>[A-Zé]{2,5}): (?<count>\d+)!$"
    reply = server.generate(regex=pattern, nsamples=8, length=30, temperature=1)
    for text, fields, reason in zip(
        reply["texts"], reply["all_fields"], reply["finish_reasons"], strict=True
    ):
        assert (text == "{name}: {count}!".format(**fields)) if reason == "stop" else fields is None
    assert "stop" in reply["finish_reasons"]
    cut = server.generate(regex=pattern, length=3)
    assert (cut["finish_reason"], "fields" in cut) == ("length", False)
    choice = server.post("/v1/completions", json={"regex": "(?P<a>yes|no)"}).json()["choices"][0]
    assert choice["fields"] == {"a": choice["text"]}


def test_a_json_schema_is_met(server):
    properties = {"ok": {"type": "boolean"}, "kind": {"enum": ["é", "b"]}}
    schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"schema": schema | {"type": "object"}}}
    reply = server.generate(response_format=wanted, length=100)
    jsonschema.validate(json.loads(reply["text"]), schema)
    assert reply["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": r"[^\s\S]"}, "cannot be used"),
        ({"regex": r"(?=a)b"}, "look-around"),
        ({"regex": "a" * 5000}, "at most 4096"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"response_format": {"type": "json_schema", "schema": {"type": "cat"}}}, "JSON schema"),
        ({"bad_words": ["a*" * 9]}, "over 8 wildcards"),
        ({"memory": "x" * 100}, "at most 64 tokens"),
    ],
)
def test_what_cannot_be_met_is_refused_with_the_cause(server, fields, cause):
    reply = server.post("/", json=fields)
    assert (reply.status_code, cause in reply.json()["error"]["message"]) == (400, True), reply.text


@settings(max_examples=15)
@given(
    st.lists(st.sampled_from(["A", "ab", "b a", "*bb*", "ba a b"]), min_size=1, max_size=3),
    st.integers(0, 999),
    st.integers(1, 20),
    st.sampled_from(["", "a", "x b "]),
)
def test_a_banned_word_is_never_sent_and_a_stream_equals_the_whole(
    server, bans, seed, length, prefix
):
    fields = {"regex": WORDS, "bad_words": bans, "seed": seed, "length": length, "prefix": prefix}
    reply = server.generate(**fields, temperature=2)
    text, last = streamed(server, **fields, temperature=2)
    assert (text, last["usage"]) == (reply["text"], reply["usage"])
    for ban in bans:
        found = re.finditer(rf"(?=\b({ban.replace('*', '[a-z]*')})\b)", text, re.I)
        assert [each[1] for each in found if each.end(1) > len(prefix)] == []
    if reply["finish_reason"] == "stop":
        assert re.fullmatch(WORDS, text[len(prefix) :])


def test_a_longer_word_still_comes_and_a_dead_end_is_named(server):
    reply = server.generate(regex="aa?", bad_words="a", nsamples=4, length=9)
    assert reply["texts"] == ["aa"] * 4
    reply = server.generate(regex="ok (a|b) more", bad_words=["a", "b"], length=20)
    assert ("ok ".startswith(reply["text"]), reply["finish_reason"]) == (True, "content_filter")


def test_a_stop_string_cannot_end_a_text_that_does_not_match(server):
    reply = server.generate(regex="[xy]{6}", stop="y", nsamples=4, length=9)
    assert reply["texts"] == ["xxxxxx"] * 4


def test_no_ngram_comes_twice_the_prompts_included(server):
    text = server.generate(prefix="abab", regex="[a-e]+", no_repeat_ngram_size=3, temperature=0)[
        "text"
    ]
    assert len({text[at : at + 3] for at in range(len(text) - 2)}) == len(text) - 2 > 3


def test_a_long_text_comes_from_one_request_and_repeats_under_load(server):
    fields = {"prefix": "x" * 300, "memory": "In memory", "context_shift": True, "seed": 4}
    alone = server.generate(**fields, length=400)
    assert alone["usage"]["completion_tokens"] == 400 and alone["prefix_tokens_dropped"] == 240
    assert server.generate(**fields, length=9999)["usage"]["completion_tokens"] == 4 * 128
    assert server.generate(**fields | {"memory": "Otherwise"}, length=400)["text"] != alone["text"]
    if server.get("/ready").json()["precision"] == "int8":
        with ThreadPoolExecutor(6) as pool:
            replies = pool.map(lambda _: server.generate(**fields, length=400), range(6))
            assert list(replies) == [alone] * 6


def test_a_sentence_is_finished_within_its_bound(server):
    fields = {"prompt": "a", "max_tokens": 5, "finish_sentence": True, "seed": 1, "n": 8}
    bias = {server.post("/tokenize", json={"prompt": c}).json()["tokens"][0]: 100 for c in "ab!"}
    for choice in server.post("/v1/completions", json=fields | {"logit_bias": bias}).json()[
        "choices"
    ]:
        assert re.fullmatch(r"[ab!]{4}(?:[ab]*!|[ab]{65})", choice["text"])


@pytest.fixture(scope="module")
def site(tiny_bundles, tmp_path_factory):
    """A bundle with its own template, banned words and hashes."""
    folder = shutil.copytree(tiny_bundles["int8"], tmp_path_factory.mktemp("site") / "site")
    files = {
        "template.toml": b"""
prompt = "<|go|>{memory}={prefix}|"
reply = ""
end = "<|end|>"
length = 30
pattern = '(?P<name>[abc]): (?P<rest>[xy] [xy] [xy])'
banned = "my list.txt"
max_copied_words = 2
novel = ["name"]
[sampling]
temperature = {default = 1, min = 0.9, max = 5}
[fields.memory]
""",
        "banned.txt": "\ufeffC\r\n".encode(),
        "corpus.bin": index_corpus(["a: x x y", "y y y"], 2, {"name": ["A"]}),
    }
    for name, data in files.items():
        add_file(folder, read_manifest(folder), name, data)
    with Server(model=folder) as server:
        yield server


def test_a_bundles_own_template_holds_and_no_field_loosens_it(site):
    reply = site.generate(nsamples=64, seed=1, temperature=0, length=999, memory="m")
    assert {each["name"] for each in reply["all_fields"]} == {"b"}
    assert {"x x y", "y y y"}.isdisjoint(rests := {each["rest"] for each in reply["all_fields"]})
    assert len(rests) > 1
    assert site.generate(nsamples=64, seed=1, memory="m", temperature=0.9) == reply


def test_only_the_callers_text_leaves_a_templates_prompt(site):
    reply = site.generate(prefix="z" * 200, memory="m" * 60)
    assert (reply["usage"]["prompt_tokens"], reply["prefix_tokens_dropped"]) == (97, 171)
    for fields, cause in (
        ({"memory": "m" * 200}, "the template and its fields take"),
        ({"prefix": "a<|go|>"}, "may not contain"),
        ({"memory": "<|end|>"}, "may not contain"),
        ({"prefix": "vitamin c"}, "not allowed"),
    ):
        assert cause in site.post("/", json=fields).json()["error"]["message"]


@pytest.mark.parametrize(
    "field",
    [
        {"regex": ".*"},
        {"response_format": {"type": "json_object"}},
        {"top_k": 1},
        {"ignore_eos": True},
        {"min_tokens": 2},
        {"logit_bias": {"1": 5}},
    ],
    ids=lambda field: next(iter(field)),
)
def test_a_field_that_a_template_does_not_allow_is_refused_by_name(site, field):
    assert site.post("/v1/completions", json=field).json()["error"]["param"] == next(iter(field))
    assert site.post("/v1/completions", json={"top_p": 1, "frequency_penalty": 0}).ok


@pytest.mark.parametrize(
    ("text", "cause"), [("pattern = '(a'", "unclosed group"), ("max_copied_words = 5", "--corpus")]
)
def test_a_template_that_cannot_be_served_stops_the_start(tiny_model, tmp_path, text, cause):
    (tmp_path / "t.toml").write_text(text)
    with Server(
        [*GPT2RUN, "serve"], model=tiny_model, template=tmp_path / "t.toml", wait=False
    ) as server:
        assert server.process.wait(100) == 1
        assert cause in server.log


def test_a_template_beside_a_bundle_is_used(tiny_bundles, tmp_path):
    bundle = shutil.copytree(tiny_bundles["int8"], tmp_path / "bundle")
    (bundle / "template.toml").write_text("pattern = '(?P<a>[ab])\\x{2014}'\nbanned = ['a']")
    with gpt2run.load(bundle) as model:
        assert model.generate(nsamples=9).all_fields == [{"a": "b"}] * 9


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("pattern = '(a'", "unclosed group"),
        ("prompt = '{seed}'\n[fields.seed]", "request field"),
        ((ROOT / "tests/fixtures/default-typo.toml").read_text(), "'Healng' is not among"),
    ],
    ids=["pattern", "field", "default"],
)
@pytest.mark.slow
def test_every_command_refuses_the_same_templates(tiny_model, tmp_path, text, cause):
    own = shutil.copytree(tiny_model, tmp_path / "own")
    (template := own / "template.toml").write_text(text)
    with pytest.raises(gpt2run.LoadError, match=cause):
        gpt2run.load(own)
    for arguments in (
        ("deploy", own, "--dry-run"),
        ("deploy", tiny_model, "--template", template, "--dry-run"),
        ("prepare", own, "--out", tmp_path / "bundle"),
        ("doctor", "--model", own),
    ):
        done = command(*arguments)
        assert (done.returncode, cause in done.stdout + done.stderr) == (1, True), arguments
