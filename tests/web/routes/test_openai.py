"""OpenAI's API, through the official client."""

import openai
import pytest

from tests.support.models import TOKENS, write_run
from tests.support.server import Server, wait_until

END = len(TOKENS) - 1

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def client_of(server, key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


def complete(server, extra=None, **fields):
    return client_of(server).completions.create(model="any", extra_body=extra, **fields)


def test_plain_and_streamed_on_the_real_model(real_server):
    fields = {"prompt": "One, two, three, four,", "temperature": 0, "stop": [" seven", "q"]}
    reply = complete(real_server, **fields)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" five, six,", "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (8, 5)
    options = {"continuous_usage_stats": True}
    chunks = list(complete(real_server, **fields, stream=True, stream_options=options))
    assert "".join(chunk.choices[0].text for chunk in chunks) == " five, six,"
    assert chunks[-1].usage == reply.usage


def test_logprobs_with_echo(real_server):
    reply = complete(
        real_server, prompt="Hi 😀 there", max_tokens=2, temperature=0, echo=True, logprobs=2
    )
    scores = reply.choices[0].logprobs
    assert scores.tokens[:4] == ["Hi", "bytes:\\x20\\xf0\\x9f\\x98", "bytes:\\x80", " there"]
    assert scores.text_offset[:5] == [0, 2, 3, 4, 10]
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    assert {len(values) for values in scores.model_dump().values()} == {6}
    assert scores.token_logprobs[-1] == max(scores.top_logprobs[-1].values()) < 0


def test_every_form_of_prompt_and_the_order_of_choices(tiny_server):
    def texts(prompt, n=1):
        choices = complete(tiny_server, prompt=prompt, seed=1, n=n).choices
        assert [choice.index for choice in choices] == list(range(len(choices)))
        return [choice.text for choice in choices]

    ids = tiny_server.post("/tokenize", json={"prompt": "in the"}).json()["tokens"]
    assert tiny_server.post("/detokenize", json={"tokens": ids}).json() == {"prompt": "in the"}
    assert texts("in the") == texts(ids) == texts([ids]) != texts("") == texts([END])
    assert texts(["in the", "b"], n=2) == texts("in the", n=2) + texts("b", n=2)


def test_the_end_token_stops_is_scored_and_is_not_shown(tiny_server):
    fields = {"prompt": [1, 2], "logit_bias": {str(END): 100}, "logprobs": 1, "max_tokens": 3}
    (choice,) = complete(tiny_server, **fields, echo=True).choices
    assert (choice.text, choice.finish_reason, len(choice.logprobs.tokens)) == ('"#', "stop", 3)
    assert (
        complete(tiny_server, {"ignore_eos": True}, **fields).choices[0].text == "<|endoftext|>" * 3
    )
    assert complete(tiny_server, {"min_tokens": 1}, **fields).usage.completion_tokens == 2


def test_no_new_tokens_is_legal(tiny_server):
    (choice,) = complete(tiny_server, prompt="abc", max_tokens=0, echo=True, logprobs=0).choices
    assert (choice.text, choice.logprobs.tokens, choice.finish_reason) == (
        "abc",
        list("abc"),
        "length",
    )


def test_each_sampling_field_takes_effect(tiny_server):
    def tokens(extra=None, **fields):
        fields = {"prompt": "a", "seed": 1, "max_tokens": 40, "logprobs": 0} | fields
        reply = complete(tiny_server, {"ignore_eos": True} | (extra or {}), **fields)
        return reply.choices[0].logprobs.tokens

    greedy = tokens(temperature=0)
    assert greedy == tokens(top_p=0) == tokens({"min_p": 1}) == tokens({"top_k": 1}, top_p=0.99)
    assert greedy != tokens() == tokens({"top_k": -1}, top_p=1, user="u", best_of=1, suffix="")
    for penalised in (
        tokens(temperature=0, presence_penalty=2),
        tokens(temperature=0, frequency_penalty=2),
        tokens({"repetition_penalty": 9}, temperature=0),
    ):
        assert len(set(penalised)) > len(set(greedy))


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"prompt": "b" * 100, "max_tokens": 29}, "max_tokens", "100 tokens.* 29.* 128"),
        ({"prompt": [1, 999]}, "prompt", "0 to 263; got 999"),
        ({"prompt": []}, "prompt", "empty"),
        ({"prompt": ["a", 1]}, "prompt", "valid"),
        ({"prompt": ["a"] * 129}, "prompt", "128.*129"),
        ({"logit_bias": {"-1": 1}}, "logit_bias", "got -1"),
        ({"logit_bias": {"1": 101}}, "logit_bias", "100; got 101"),
        ({"best_of": 2}, "best_of", "at most n"),
        ({"suffix": "a"}, "suffix", "empty"),
        ({"logprobs": 21}, "logprobs", "20; got 21"),
        ({"logprobs": 20, "n": 128, "max_tokens": 100}, "logprobs", "262144 scores"),
        ({"stop": ["a"] * 33}, "stop", "32.*33"),
        ({"extra": {"min_tokens": 17}}, "min_tokens", "max_tokens"),
        ({"extra": {"deadline_ms": 1}, "max_tokens": 120, "n": 64}, "deadline_ms", "even alone"),
    ],
)
def test_a_bad_request(tiny_server, fields, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        complete(tiny_server, **{"prompt": "a"} | fields)
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")


def test_models_are_listed_and_responses_points_to_completions(tiny_server):
    client = client_of(tiny_server)
    assert (
        [model.id for model in client.models.list()]
        == ["tiny"]
        == [client.models.retrieve("a/b").id]
    )
    with pytest.raises(openai.BadRequestError, match="/v1/completions"):
        client.responses.create(model="tiny", input="hi")


def test_the_client_raises_its_own_error_for_each_other_kind(slow_model):
    models = f"a={slow_model},broken=./nowhere"
    with Server(model=models, api_keys="k", max_batch=1, max_queue=0, deadline_ms=0) as server:
        create = client_of(server, "k").completions.create
        with pytest.raises(openai.AuthenticationError):
            complete(server, prompt="a")
        with pytest.raises(openai.NotFoundError):
            create(model="b", prompt="a")
        with pytest.raises(openai.InternalServerError) as caught:
            create(model="broken", prompt="a")
        assert caught.value.response.headers["x-should-retry"] == "false"
        stream = create(
            model="a", prompt="a", max_tokens=60000, stream=True, extra_body={"ignore_eos": True}
        )
        wait_until(lambda: server.occupancy() == (1, 0))
        with pytest.raises(openai.RateLimitError):
            create(model="a", prompt="a")
        server.runner.kill()
        with pytest.raises(openai.APIError, match="has stopped"):
            list(stream)


def test_a_seed_of_minus_one_is_random_and_the_reply_names_the_one_used(tiny_server):
    first, second = (tiny_server.generate(seed=-1, length=20) for _ in range(2))
    assert 0 <= first["seed"] != second["seed"]
    assert tiny_server.generate(seed=first["seed"], length=20) == first


@pytest.mark.slow
def test_a_run_that_spells_its_end_marker_stops_at_it(tmp_path):
    with Server(model=write_run(tmp_path / "run")) as server:
        fields = {"regex": r"ab<\|endoftext\|>c|ab", "max_tokens": 30, "n": 8, "seed": 1}
        choices = server.post("/v1/completions", json=fields).json()["choices"]
        assert {(each["text"], each["finish_reason"]) for each in choices} == {("ab", "stop")}


def test_min_tokens_may_reach_a_templates_length(tiny_model, tmp_path):
    (tmp_path / "t.toml").write_text("length = 60")
    with Server(model=tiny_model, template=tmp_path / "t.toml") as server:
        reply = server.post("/v1/completions", json={"min_tokens": 50}).json()
        assert reply["usage"]["completion_tokens"] >= 50


def test_a_prompts_alternatives_are_refused_where_they_could_show_a_bad_word(tiny_server):
    fields = {"prompt": "Hi", "echo": True, "bad_words": ["a"], "max_tokens": 1}
    refused = tiny_server.post("/v1/completions", json=fields | {"logprobs": 2})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "echo")
    assert tiny_server.post("/v1/completions", json=fields | {"logprobs": 0}).ok
