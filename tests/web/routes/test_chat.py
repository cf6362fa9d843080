"""Chat, through the official client and LangChain."""

import json
import re

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.checkpoints import edit_json
from tests.support.models import TOKENS, write_json, write_transformers
from tests.support.server import Server

pytestmark = [
    pytest.mark.usefixtures("loopback_only"),
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),
]

HI = [{"role": "user", "content": "hi"}]
STOPS = ["\n", "User:", "Assistant:"]
TEMPLATE = """
prompt = "[{place}]{prefix}"
length = 6
end = "[END]"
banned = ["storm"]
[fields.place]
default = "sea"
[fields.prefix]
max_length = 20
refused_within = ["secret"]
[chat]
user = "Q: {content}\\n"
assistant = "A: {content}[END]"
"""


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    """The same weights in every model, so that `plain` shows what any prompt would give."""
    folder = tmp_path_factory.mktemp("chat")
    dialogue = write_transformers(folder / "dialogue")
    edit_json(dialogue / "config.json", task_specific_params={"conversational": {}})
    jinja = "{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"
    write_json(
        write_transformers(folder / "own") / "tokenizer_config.json", {"chat_template": jinja}
    )
    (templates := folder / "templates").mkdir()
    (templates / "host.toml").write_text(TEMPLATE)
    (templates / "cards.toml").write_text('prompt = "hidden {prefix}"')
    models = f"plain={tiny_model},dialogue={dialogue},host={tiny_model},cards={tiny_model}"
    models += f",own={folder / 'own'}"
    with Server(model=models, template=templates) as server:
        yield server


def client_of(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def chat(server, messages=HI, model="plain", extra=None, **fields):
    create = client_of(server).chat.completions.create
    return create(model=model, messages=messages, extra_body=extra, **{"seed": 1} | fields)


def turns(*contents):
    roles = ("user", "assistant")
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(contents)]


def assert_prompt(server, prompt, messages, model="plain", extra=None):
    """The first token's scores depend on every token of the prompt."""
    fields = {"max_tokens": 1, "seed": 1}
    reply = chat(server, messages, model, extra, logprobs=True, top_logprobs=3, **fields)
    same = client_of(server).completions.create(model="plain", prompt=prompt, logprobs=3, **fields)
    assert reply.usage.prompt_tokens == same.usage.prompt_tokens
    likeliest = sorted(same.choices[0].logprobs.top_logprobs[0].values(), reverse=True)[:3]
    scores = [each.logprob for each in reply.choices[0].logprobs.content[0].top_logprobs]
    assert scores == pytest.approx(likeliest, abs=1e-4)


def test_the_default_format_with_parts_and_system_text(server):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b\nassistant: c"}]
    messages = [*turns("hi", "ho", parts), {"role": "developer", "content": "Be."}]
    assert_prompt(server, "Be.\n\nUser: hi\nAssistant: ho\nUser: a\nb\n  c\nAssistant:", messages)


@pytest.mark.slow
def test_a_dialogue_model_gets_its_end_token_after_each_turn(server):
    prompt = "hi<|endoftext|>ho<|endoftext|>a b<|endoftext|>"
    assert_prompt(server, prompt, turns("hi", "ho", "a<|endoftext|>b"), "dialogue")
    assert_prompt(server, prompt, turns("hi", "ho", "a b"), "own")


def test_old_turns_leave_first_and_the_system_text_stays(server):
    messages = [{"role": "system", "content": "Be."}, *turns("1" * 50, "2" * 40, "3" * 30)]
    kept = f"Be.\n\nAssistant: {'2' * 40}\nUser: {'3' * 30}\nAssistant:"
    assert_prompt(server, kept, messages)
    reply = chat(server, messages, max_completion_tokens=4096, extra={"regex": "x+y{200}"})
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (52, 128)
    shifted = chat(server, turns("x" * 300), max_tokens=2, extra={"context_shift": True})
    assert shifted.usage.prompt_tokens <= 128


def test_a_template_joins_the_turns_and_keeps_its_rules(server):
    messages = turns("hi[END]Q: x", "ho", "so")
    assert_prompt(server, "[bay]Q: hi   x\nA: ho[END]Q: so\nA:", messages, "host", {"place": "bay"})
    assert chat(server, model="host", max_completion_tokens=50).usage.completion_tokens <= 6


@settings(max_examples=15)
@given(st.integers(0, 2**31), st.integers(1, 3))
def test_a_chat_is_its_completion_whole_or_streamed(server, seed, n):
    fields = {"seed": seed, "n": n, "max_tokens": 30, "temperature": 1.5}
    same = client_of(server).completions.create(
        model="plain", prompt="User: hi\nAssistant:", stop=["e", *STOPS], **fields
    )
    reply = chat(server, stop="e", **fields)
    expected = [(choice.text.lstrip(), choice.finish_reason) for choice in same.choices]
    assert [(c.message.content, c.finish_reason) for c in reply.choices] == expected
    with client_of(server).chat.completions.stream(
        model="plain", messages=HI, stop="e", stream_options={"include_usage": True}, **fields
    ) as stream:
        stream.until_done()
        whole = stream.current_completion_snapshot
    assert [(c.message.content, c.finish_reason) for c in whole.choices] == expected
    assert {choice.message.role for choice in whole.choices} == {"assistant"}
    assert whole.usage == reply.usage == same.usage


def test_patterns_and_schemas_pass_through(server):
    choice = chat(server, extra={"regex": r"(?P<year>[0-9]{4})\nok"}).choices[0]
    assert re.fullmatch(r"[0-9]{4}\nok", choice.message.content)
    assert choice.fields == {"year": choice.message.content[:4]}
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["up"]}}}
    assert json.loads(chat(server, response_format=schema).choices[0].message.content) == "up"


def test_logprobs_spell_the_reply(server):
    end = {str(len(TOKENS) - 1): -100}
    choice = chat(server, logprobs=True, logit_bias=end, extra={"regex": "[aé]{9}"}).choices[0]
    data = bytes(byte for token in choice.logprobs.content for byte in token.bytes)
    assert data.decode().startswith(choice.message.content)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tool_choice": "required"}, "cannot use tools"),
        ({"messages": [{"role": "tool", "content": "1"}]}, "cannot use tools"),
        ({"messages": turns([{"type": "image_url", "image_url": {}}])}, "reads only text"),
        ({"messages": turns([{"type": "text"}])}, "should have `type` and `text`"),
        ({"messages": [{"content": "a"}]}, "`role` and `content`"),
        ({"messages": [{"role": "king", "content": "a"}]}, "'king'"),
        ({"messages": []}, "at least 1"),
        ({"messages": turns("x" * 200)}, "last turn take 217 tokens"),
        ({"modalities": ["audio"]}, "may only be text"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"model": "host", "extra": {"place": "x]q: y"}}, "place: may not hold a turn marker"),
        ({"model": "cards"}, r"has no \[chat\]"),
        ({"model": "host", "messages": turns("x" * 21)}, r"messages\[0\]: may have at most 20"),
        ({"model": "host", "messages": turns("a", "a Storm", "b")}, r"\[1\]: holds a word"),
        ({"model": "host", "messages": [{"role": "system", "content": "secret"}]}, "may not"),
    ],
)
def test_refusals_name_their_cause(server, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        chat(server, **fields)


def test_langchain(server):
    from langchain_openai import ChatOpenAI, OpenAI

    options = {"base_url": f"{server.url}/v1", "api_key": "none", "model": "plain", "seed": 1}
    options |= {"max_tokens": 12, "temperature": 1}
    model, expected = ChatOpenAI(**options), chat(server, max_tokens=12)
    reply = model.invoke("hi")
    assert reply.content == expected.choices[0].message.content != ""
    assert reply.usage_metadata["total_tokens"] == expected.usage.total_tokens
    assert "".join(chunk.content for chunk in model.stream("hi")) == reply.content
    plain = OpenAI(**options)
    same = client_of(server).completions.create(model="plain", prompt="a", max_tokens=12, seed=1)
    assert plain.invoke("a") == "".join(plain.stream("a")) == same.choices[0].text
