import json

import pytest
import requests

from gpt2run.errors import UserError
from gpt2run.settings import load_settings
from gpt2run.web.http.request_log import trace_fields
from tests.support.server import Server, wait_until

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def locked(tiny_model):
    with Server(
        model=tiny_model,
        api_keys="secret-1, secret-2,secret-3\n",
        allowed_origins="https://App.example.com:443/",
        max_length=20,
        rate_limit="100/day",
        workers=2,
        log_format="json",
    ) as server:
        yield server


def call(server, key="secret-1", path="/generate", headers=None, **fields):
    headers = {"Authorization": f"bearer {key}"} | (headers or {})
    return server.post(path, json={"length": 0} | fields, headers=headers)


def test_a_key_is_needed_everywhere_but_probes_and_the_page(locked):
    for path in ("/", "/v1/completions", "/v1/models", "/tokenize", "/metrics", "/nowhere"):
        assert locked.get(path).status_code == 401
    for path in ("/health", "/ready", "/openapi.json"):
        assert locked.get(path).ok
    for key in ("", "secret-", "secret-11", "é"):
        assert call(locked, key).status_code == 401
    assert call(locked).ok


def test_only_listed_origins_and_the_servers_own_may_call(locked):
    allowed = {"Origin": "https://app.example.com"}
    asked = allowed | {"Access-Control-Request-Method": "POST"}
    preflight = requests.options(locked.url, headers=asked, timeout=60)
    for reply, status in (
        (call(locked, headers=allowed), 200),
        (call(locked, "no", headers=allowed), 401),
        (preflight, 200),
    ):
        assert (reply.status_code, reply.headers["Access-Control-Allow-Origin"]) == (
            status,
            allowed["Origin"],
        )
    assert call(locked, headers={"Origin": locked.url}).ok
    for origin in ("https://appxexample.com", "https://app.example.com.test", "null"):
        reply = call(locked, headers={"Origin": origin})
        assert reply.status_code == 403
        assert "Access-Control-Allow-Origin" not in reply.headers


def test_length_is_capped_and_each_key_has_its_tokens_over_all_workers(locked):
    replies = [call(locked, "secret-2", length=1000) for _ in range(5)]
    assert [reply.status_code for reply in replies] == [200] * 4 + [429]
    assert replies[0].json()["usage"] == {
        "prompt_tokens": 1,
        "completion_tokens": 20,
        "total_tokens": 21,
    }
    assert 86000 < int(replies[-1].headers["Retry-After"]) <= 86400
    assert call(locked, "secret-2", length=15).ok
    reply = call(locked, "secret-3", "/v1/completions", length=None, max_tokens=99, ignore_eos=True)
    assert reply.json()["usage"]["completion_tokens"] == 20
    assert (
        "rate limit is 100"
        in call(locked, "secret-3", length=20, nsamples=9).json()["error"]["message"]
    )


def test_logs_are_json_with_the_trace_and_without_keys_or_prompts(locked):
    call(locked, "wrong-secret")
    call(
        locked, path="/?prefix=private", headers={"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"}
    )
    wait_until(lambda: TRACE in locked.log)
    (entry,) = [e for e in map(json.loads, locked.log.splitlines()) if TRACE in str(e)]
    assert (entry["severity"], entry["httpRequest"]["status"]) == ("INFO", 200)
    assert entry["logging.googleapis.com/spanId"] == "00f067aa0ba902b7"
    assert "secret" not in locked.log
    assert "private" not in locked.log


def test_googles_trace_header_has_a_decimal_span():
    fields = trace_fields({"HTTP_X_CLOUD_TRACE_CONTEXT": f"{TRACE}/255;o=1"})
    assert list(fields.values()) == [TRACE, "00000000000000ff", True]
    assert trace_fields({"HTTP_TRACEPARENT": "x\ny"}) == {}


@pytest.mark.parametrize("proxies", [0, 1])
def test_a_forged_forwarding_header_buys_nothing(slow_model, proxies):
    def status(forwarded):
        return server.get("/?length=9", headers={"X-Forwarded-For": forwarded}).status_code

    with Server(
        model=slow_model, rate_limit="15/hour", trusted_proxies=proxies, log_prompts=1
    ) as server:
        assert status("192.0.2.1, 2001:db8::1") == 200
        assert status("192.0.2.2, 2001:db8::2") == 429
        assert status("192.0.2.1, 198.51.100.7") == (200 if proxies else 429)
        server.get("/", params={"prefix": "a\n\x1b[2J", "length": 0})
        wait_until(lambda: "prompt=" in server.log and "2J" in server.log)
        assert "\x1b" not in server.log


def test_running_requests_count_in_full_and_the_unused_part_comes_back(slow_model):
    with Server(model=slow_model, rate_limit="100000/hour") as server:
        client = server.begin("length=65000")
        wait_until(lambda: server.occupancy() == (1, 0))
        assert server.get("/?length=40000").json()["error"]["code"] == "rate_limited"
        client.close()
        wait_until(lambda: server.occupancy() == (0, 0))
        with server.get("/?length=40000&stream=1", stream=True) as reply:
            assert reply.ok


@pytest.mark.parametrize(
    "wrong", [{"api_keys": " , "}, {"allowed_origins": "example.com"}, {"rate_limit": "lots"}]
)
def test_a_guard_that_is_set_wrongly_stops_the_start(wrong):
    with pytest.raises(UserError, match="should"):
        load_settings(**wrong)


def test_the_length_cap_leaves_the_rest_of_the_window_to_the_prompt(tiny_model):
    with Server(model=tiny_model, max_length=20) as server:
        usage = server.generate(prefix="z" * 200)["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (107, 20)
        assert server.post("/v1/completions", json={"prompt": [1] * 100, "max_tokens": 99}).ok


def test_on_knative_clients_that_cannot_be_told_apart_are_warned_of(tiny_model):
    knative = {"K_SERVICE": "a", "KUBERNETES_SERVICE_HOST": "127.0.0.1"}
    with Server(model=tiny_model, rate_limit="9/hour", env=knative) as server:
        assert "all clients here count as one" in server.log


@pytest.mark.parametrize(
    ("settings", "longest"),
    [({}, 200), ({"api_keys": "k"}, 300), ({"public_limits": 0}, 300), ({"max_length": 250}, 250)],
)
def test_on_cloud_run_a_server_without_keys_has_limits_unless_told(slow_model, settings, longest):
    with Server(model=slow_model, env={"K_SERVICE": "a"}, **settings) as server:
        reply = server.post("/", json={"length": 300}, headers={"Authorization": "Bearer k"})
        assert reply.json()["usage"]["completion_tokens"] == longest


def test_the_owners_deadline_cuts_a_lone_request_whatever_it_asks(slow_model):
    with Server(model=slow_model, deadline_ms=300) as server:
        for own in (None, 86_400_000):
            assert server.generate(length=65000, deadline_ms=own)["finish_reason"] == "deadline"
