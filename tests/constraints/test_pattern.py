"""The two engines agree on a pattern, and a caller's one is held to its limits."""

import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import re2
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2run.constraints.groups import Groups
from gpt2run.constraints.pattern import Pattern, byte_tokenizer
from gpt2run.constraints.types import Source
from gpt2run.errors import UserError
from gpt2run.text.regex_syntax import plain_form
from tests.support.server import Server, wait_until

ATOMS = [
    *(r"\d", r"\D", r"\w", r"\W", r"\s", r"\S", ".", "a", "é", r"\x{2014}", r"\u2014", r"\."),
    *(r"[^\W_]", r"[\s\S]", r"[]a]", r"[^\d\]]", "[[:alpha:]]", r"\p{Lu}", "(?i:É)", "(?:a|1)"),
]
atoms = st.builds(str.__add__, st.sampled_from(ATOMS), st.sampled_from(["", "+", "*?", "{1,2}"]))
sequences = st.lists(atoms, min_size=1, max_size=2).map("".join)


def compiled(regex, **options):
    return Pattern(Source(regex, **options), byte_tokenizer())


def matches(pattern, text):
    return bool(pattern.read(text, is_whole=True))


@settings(max_examples=60)
@given(sequences, sequences, st.lists(st.text("aÉé1٣_—. \xa0\n]", max_size=4), min_size=30))
def test_the_engines_take_the_same_texts_and_every_start_has_its_groups(first, second, texts):
    pattern, plain = (
        compiled(f"(?P<a>{first}){second}", partial_groups=True),
        compiled(first + second),
    )
    groups = Groups(plain_form(f"(?P<a>{first}){second}"), partial=False)
    for text in texts:
        assert matches(plain, text) == bool(groups.read(text, True))
        if matches(plain, text):
            assert all(len(pattern.read(text[:end], False)) == 2 for end in range(len(text) + 1))


@pytest.mark.parametrize(
    ("regex", "matching", "other"),
    [
        (r"\d", "7", "٣"),
        (r"^up$|^down$", "down", "updown"),
        (r"(?i)^(?:^a|b)(c$|d)\z", "AC", "a"),
        (r"[$^]\$", "^$", ""),
        (r"a\\$", "a\\", "a\\$"),
        (r"\w+", "Größe", "a b"),
    ],
)
def test_what_a_pattern_means(regex, matching, other):
    assert (matches(compiled(regex), matching), matches(compiled(regex), other)) == (True, False)


@pytest.mark.parametrize(
    "regex",
    ["a(^b)", "(?P<a>[a-z&&[^b]])", "(?x)(?P<a>a b)", "(?P<a> of|~((x{300}){300}){300})", "a)|(b"],
)
def test_what_either_engine_cannot_read_is_refused(regex):
    with pytest.raises(UserError, match="cannot be used"):
        compiled(regex)


def test_groups_are_read_from_long_repeats_of_large_classes():
    pattern = compiled(r"(?P<a>[\w ]{1,400})é\. (?P<b>[^\W\d]{1, 300})\S+?")
    assert pattern.read("猫 ß犬é. Öa—", True) == [{"a": (0, 4), "b": (7, 9)}]


@given(st.text("éÉkK\u212a\u017f猫ßⒶⓐ —", max_size=6))
def test_groups_that_ignore_case_are_read_as_re2_reads_them_without_stand_ins(text):
    parts = plain_form(r"(?i)(?P<a>[^\w]*?[ⓐs]?)(?P<b>[\w ]{0,3}?)(?P<c>É|k|(?-i:é))?(?P<d>.*)")
    match = re2.fullmatch("".join(parts), text)
    assert Groups(parts, False).read(text, True) == [
        {n: match.span(at) for at, n in enumerate("abcd", 1)}
    ]


def test_patterns_that_together_fill_the_sandbox_each_give_their_own_text(tiny_server):
    def ask(most):
        return tiny_server.generate(regex=rf"(?i)(?P<n>\w{{1,{most}}})\.", length=4, seed=1)

    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(ask, range(30, 42)))
    assert together == list(map(ask, range(30, 42)))
    assert "content_filter" not in [reply["finish_reason"] for reply in together]


def test_json_may_have_a_space_but_no_more():
    pattern = compiled("", json_schema='{"type": "object"}')
    texts = ['{"a":1}', '{"a": [1, 2]}', '{"a":1, "b": 2}', '{"a":  1}', '{"a":\n1}']
    assert [matches(pattern, text) for text in texts] == [True, True, True, False, False]


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def doubling(levels, keyword):
    definitions = {f"d{n}": {keyword: [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(levels)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{levels}": {"minLength": 1}}}


SCHEMAS = {
    "a long pattern": {"type": "string", "pattern": "a?" * 16000},
    "pattern properties": {"patternProperties": {f"^{n}$": {} for n in range(1500)}},
    "deep": nested(130),
    "half a pair": {"const": "\ud800"},
    "a huge number": {"maximum": 10**400},
    "doubling": doubling(40, "allOf"),
    "many items": {"type": "array", "minItems": 10**9, "items": {"const": 1}},
    "its own options": {"x-guidance": {"lenient": True}, "type": "array", "uniqueItems": True},
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_costly_or_broken_schema_is_answered_and_the_next_one_works(tiny_server, name):
    def ask(schema):
        wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
        return tiny_server.post("/", data=json.dumps({"response_format": wanted, "length": 9}))

    reply = ask(SCHEMAS[name])
    if reply.status_code != 200 or name in ("deep", "half a pair", "its own options"):
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "response_format")
    assert ask({"const": len(name)}).json()["text"] == str(len(name))


def test_a_pattern_that_forces_a_huge_text_costs_only_what_is_written(tiny_server):
    assert tiny_server.generate(regex="((x{999}){999}){999}", length=5)["text"] == "xxxxx"


def test_a_large_real_schema_is_within_the_limits(tiny_server):
    kinds = [
        {"type": "string", "maxLength": 200},
        {"type": "string", "format": "date-time"},
        {"type": "number", "minimum": -90, "maximum": 90},
        {"type": "array", "items": {"enum": ["red", "green"]}, "maxItems": 20},
    ]
    properties = {f"field_{n}": kinds[n % 4] for n in range(200)}
    schema = {"type": "object", "properties": properties, "required": list(properties)[::2]}
    reply = tiny_server.generate(response_format={"type": "json_object", "schema": schema})
    assert re.match(r'\{\s*"field_0"', reply["text"])


def test_text_that_a_tokenizer_could_expand_counts_in_full(tiny_server):
    messages = [{"role": "user", "content": "\ufdfa" * 99_000 + "Ｕser:"}] * 3
    body = json.dumps({"messages": messages}, ensure_ascii=False).encode()
    assert "300000 characters" in tiny_server.post("/v1/chat/completions", data=body).text


def test_a_schema_that_explodes_at_a_later_token_ends_only_its_own_text(real_server):
    costly = {"type": "string", "pattern": "a?" * 16000}
    schema = {"type": "array", "prefixItems": [{"const": 1}, costly], "minItems": 2}
    fields = {"regex": "[a-z ]{200}", "length": 40, "seed": 1}
    alone = real_server.generate(**fields)
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(real_server.generate, **fields)
        wanted = {"type": "json_object", "schema": schema}
        reply = real_server.post("/", json={"response_format": wanted, "length": 20})
    assert reply.status_code == 400 or reply.json()["finish_reason"] == "content_filter"
    assert beside.result() == alone


def test_a_new_child_or_parent_takes_over_from_one_that_was_killed(tiny_model):
    fields = {"regex": "(?P<a>[a-z]{9})", "seed": 1}
    with Server(model=tiny_model) as server:
        first = server.generate(**fields)
        [parent] = server.runner.children()
        for processes in (parent.children(), [parent, *parent.children()]):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            wait_until(lambda processes=processes: {*processes}.isdisjoint(server.processes()))
            assert server.generate(**fields) == first
