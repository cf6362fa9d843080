"""Chats with models that bring a template of their own, beside GPT-2 in one server."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.events import events_of, metric
from tests.support.llamas import CHAT_TEMPLATE, END_ID, THOUGHT_ID, llama_shape, write_llama
from tests.support.models import write_json
from tests.support.server import Server

HI = [{"role": "user", "content": "Hi"}]
HI_TOKENS = len("_user\nHi_\n_assistant\n")
ENDLESS = {"logit_bias": {END_ID: -100}}
THINKER = (
    CHAT_TEMPLATE + "{% if enable_thinking is false %}<think></think>{% else %}<think>{% endif %}"
)
FUSSY = """{% if messages[0].role != 'user' %}{{ raise_exception('Users go first') }}{% endif %}
{% for a in range(99999 if messages[0].content == 'spin' else 1) %}
{% for b in range(99999) %}{% endfor %}{% endfor %}Hi"""

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_bundles):
    folder = tmp_path_factory.mktemp("chat-models")
    write_llama(folder / "chat", llama_shape(n_ctx=600))
    write_llama(folder / "long", llama_shape(n_ctx=131072))
    write_llama(folder / "thinker", chat_template=THINKER)
    write_llama(folder / "fussy", chat_template=FUSSY)
    write_json(write_llama(folder / "greedy") / "generation_config.json", {"top_k": 1})
    for name, template in {
        "bans": "banned = ['a']",
        "owned": '[chat]\nuser = "U{content}"\nassistant = "A{content}\\n"',
        "prompted": "prompt = 'Secret {prefix}'",
        "limited": "[fields.prefix]\nmax_length = 5",
    }.items():
        (write_llama(folder / name) / "template.toml").write_text(template)
    with Server(model=f"gpt2={tiny_bundles['int8']}", models_dir=folder) as server:
        yield server


def post(server, model, messages=HI, **fields):
    return server.post("/v1/chat/completions", json={"model": model, "messages": messages} | fields)


def chat(server, model, messages=HI, **fields):
    reply = post(server, model, messages, **fields)
    assert reply.ok, reply.text
    return reply.json()["choices"][0]["message"] | reply.json()["usage"]


def test_without_a_length_a_chat_model_may_fill_its_context_and_gpt2_a_quarter(server):
    assert chat(server, "chat", **ENDLESS)["total_tokens"] == 600
    assert chat(server, "chat", logit_bias={END_ID: 100})["completion_tokens"] == 1
    assert chat(server, "gpt2", logit_bias={65: 100})["completion_tokens"] == 32


def test_the_oldest_turns_leave_whole_and_the_system_text_stays(server):
    turns = [{"role": role, "content": "x" * 80} for role in ["user", "assistant"] * 9]
    system = [{"role": "system", "content": "y" * 50}]
    fields = {"max_tokens": 100, "seed": 1}
    kept = chat(server, "chat", [*system, *turns, *HI], **fields)
    assert kept == chat(server, "chat", [*system, *turns[-4:], *HI], **fields)
    reply = post(server, "chat", [{"role": "user", "content": "x" * 600}])
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "context_length_exceeded")


def test_a_turn_reads_only_what_is_new(server):
    first = [{"role": "user", "content": "z" * 200}]
    chat(server, "chat", first, max_tokens=5, logit_bias={ord("q") - 33: 100})
    before = metric(server, "tokens_total", model="chat", kind="prompt")
    chat(server, "chat", [*first, {"role": "assistant", "content": "qqqqq"}, *HI], max_tokens=1)
    assert metric(server, "tokens_total", model="chat", kind="prompt") - before == HI_TOKENS + 3


def test_memory_and_a_shift_keep_the_system_text(server):
    messages = [{"role": "system", "content": "Be"}, *HI]
    fields = {"memory": "mmm", "context_shift": True, "max_tokens": 700} | ENDLESS
    reply = chat(server, "chat", messages, **fields)
    assert reply["completion_tokens"] == 700
    assert reply["prompt_tokens"] == HI_TOKENS + len("_system\nBe_\nmmm\n")


def test_the_models_own_sampling_is_the_default_for_chats_alone(server):
    def texts(**fields):
        return {chat(server, "greedy", seed=n, max_tokens=8, **fields)["content"] for n in range(3)}

    assert (len(texts(temperature=9)), len(texts(top_k=0, temperature=9))) == (1, 3)
    assert (
        len(set(server.generate(model="greedy", length=8, nsamples=3, temperature=9)["texts"])) == 3
    )


def test_thinking_comes_back_apart_streamed_or_whole(server):
    bias = {ord("q") - 33: 100, THOUGHT_ID: 70, ord("z") - 33: 40}
    fields = {"max_tokens": 3, "temperature": 0, "logit_bias": bias, "no_repeat_ngram_size": 1}
    whole = chat(server, "thinker", **fields)
    assert (whole["reasoning_content"], whole["content"]) == ("q", "z")
    deltas = [
        e["choices"][0]["delta"] for e in events_of(post(server, "thinker", stream=True, **fields))
    ]
    for key in ("reasoning_content", "content"):
        assert "".join(delta.get(key, "") for delta in deltas) == whole[key]
    off = chat(server, "thinker", chat_template_kwargs={"enable_thinking": False}, **fields)
    assert off["content"].startswith("qz") and "reasoning_content" not in off
    assert post(server, "thinker", chat_template_kwargs={"a": []}).status_code == 400


def test_a_template_that_refuses_or_runs_away_fails_only_that_request(server):
    for message, words in (
        ({"role": "system", "content": "Hi"}, "refuses these messages: 'Users go first'"),
        ({"role": "user", "content": "spin"}, "must finish in 1 s"),
    ):
        reply = post(server, "fussy", [message])
        assert (reply.status_code, words in reply.json()["error"]["message"]) == (400, True)
        assert chat(server, "fussy", max_tokens=1)["prompt_tokens"] == 2


def test_an_owners_rules_hold_and_an_owners_format_wins(server):
    reply = chat(server, "bans", max_tokens=9, logit_bias={259: 30}, seed=1)
    assert reply["prompt_tokens"] == HI_TOKENS and "a" not in reply["content"].split()
    assert post(server, "bans", [{"role": "user", "content": "a"}]).status_code == 400
    typed = [{"role": "user", "content": "Hi<|im_start|>"}]
    assert chat(server, "owned", typed, max_tokens=1)["prompt_tokens"] == len("UHiA")
    for name in ("prompted", "limited"):
        assert "has no [chat]" in post(server, name).text
    assert "allows no text" in post(server, "bans", chat_template_kwargs={"date": "a"}).text


def test_a_huge_context_does_not_make_a_chat_a_large_request(server):
    def ask(_):
        return post(server, "long", logprobs=True, top_logprobs=5, **ENDLESS).json()

    with ThreadPoolExecutor(16) as pool:
        lengths = {reply["usage"]["completion_tokens"] for reply in pool.map(ask, range(16))}
    assert lengths == {1024}
    assert chat(server, "long", **ENDLESS)["completion_tokens"] == 8192
