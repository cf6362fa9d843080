"""One limit for several instances, with a real Redis and a real nginx."""

import asyncio
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis as redis_client
import requests

from gpt2run.engine.types import Job, Refused
from gpt2run.errors import UserError
from gpt2run.runner.rate_limit_store import RETRY_AFTER_S, SharedRateLimit
from gpt2run.settings import load_settings
from tests.support.daemons import nginx, redis
from tests.support.server import Server, wait_until

pytestmark = pytest.mark.slow


def spent(url):
    with redis_client.from_url(url) as client:
        return sum(int(client.get(key)) for key in client.scan_iter())


def test_one_limit_holds_for_two_instances_and_charges_what_usage_says(tiny_model):
    with redis() as (url, _):
        shared = {"model": tiny_model, "rate_limit": "200/hour", "rate_limit_store": url}
        with (
            Server(api_keys="first-key,second-key", **shared) as one,
            Server(api_keys="second-key,first-key", **shared) as two,
        ):

            def ask(server, key="first-key", **fields):
                return server.post("/", json=fields, headers={"Authorization": f"Bearer {key}"})

            fields = {"prefix": "abcde", "length": 40, "nsamples": 3, "seed": 1}
            stop = ask(one, "second-key", **fields).json()["text"][9:11].strip("\ufffd") or "a"
            usage = ask(one, truncate=stop, **fields).json()["usage"]["total_tokens"]
            wait_until(lambda: spent(url) == 125 + usage, 10)
            assert ask(two, length=199 - usage).ok
            refused = ask(one, length=1)
            assert refused.json()["error"]["code"] == "rate_limited"
            assert int(refused.headers["Retry-After"]) > 3000
            assert ask(two, "second-key", length=1).ok


@pytest.mark.alone
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["down", "slow"])
def test_without_its_store_an_instance_serves_under_its_own_limit(tiny_model, fault):
    with (
        redis() as (url, process),
        Server(model=tiny_model, rate_limit="30/hour", rate_limit_store=url) as server,
    ):
        server.generate(length=10)
        assert "rate_limit_store_down 0.0" in server.get("/metrics").text
        process.send_signal(fault)
        server.generate(length=10)
        assert server.get("/?length=10").json()["error"]["code"] == "rate_limited"
        assert "rate_limit_store_down 1.0" in server.get("/metrics").text
        assert server.log.count("limits are per instance") == 1
        assert "a-password" not in server.log
        if fault == signal.SIGSTOP:
            process.send_signal(signal.SIGCONT)
            time.sleep(RETRY_AFTER_S + 0.5)
            server.generate(length=1)
            assert "answers again" in server.log


async def all_calls_end():
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})


@pytest.mark.parametrize("turns", [1, 2, 5, 10, 20])
def test_a_client_that_leaves_while_the_store_is_asked_pays_nothing(turns):
    async def leave(limit, job, store):
        store.send_signal(signal.SIGSTOP)
        reserving = asyncio.create_task(limit.reserve(job))
        for _ in range(turns):
            await asyncio.sleep(0)
        reserving.cancel()
        store.send_signal(signal.SIGCONT)
        with pytest.raises(asyncio.CancelledError):
            await reserving
        await all_calls_end()

    with redis() as (url, store):
        limit, job = SharedRateLimit("100/hour", url), Job([[0]], 99)
        asyncio.run(leave(limit, job, store))
        limit.require(job.client, job.most_tokens)
        assert spent(url) == 0


@pytest.mark.parametrize("used", [0, 4, 10, 25])
@pytest.mark.parametrize("late", [False, True])
def test_the_store_ends_with_what_was_used_be_it_more_or_less_than_was_reserved(used, late):
    async def use(limit, store):
        if late:
            store.send_signal(signal.SIGSTOP)
        settle = await limit.reserve(Job([[0]], 9))
        store.send_signal(signal.SIGCONT)
        settle(used)
        await all_calls_end()

    with redis() as (url, store):
        asyncio.run(use(SharedRateLimit("100/hour;1000/day", url), store))
        assert spent(url) == 2 * used


def test_a_burst_on_two_instances_gets_the_limit_and_refusals_cost_nothing():
    async def burst(limits):
        asked = [limit.reserve(Job([[0]], 9)) for limit in limits * 10]
        outcomes = await asyncio.gather(*asked, return_exceptions=True)
        await all_calls_end()
        return outcomes

    with redis() as (url, _):
        outcomes = asyncio.run(burst([SharedRateLimit("100/hour", url) for _ in range(2)]))
        assert sum(isinstance(each, Refused) for each in outcomes) == 10
        assert spent(url) == 100


def test_a_store_with_a_bad_port_is_refused_without_showing_it():
    with pytest.raises(UserError, match=r"is not a valid Redis URL$"):
        SharedRateLimit("9/hour", "redis://:a-password@127.0.0.1:port")


@pytest.mark.parametrize("url", ["localhost:6379", "http://:a-password@host"])
def test_a_wrong_store_is_refused_without_showing_it(url):
    with pytest.raises(UserError, match=r"should be a Redis URL, as redis://[\d.:]+$"):
        load_settings(rate_limit="9/hour", rate_limit_store=url)


@pytest.mark.alone
def test_behind_nginx_streams_flow_and_a_stopped_instance_loses_nothing_silently(slow_model):
    with redis() as (url, _):
        shared = {"model": slow_model, "rate_limit": "10000000/hour", "rate_limit_store": url}
        shared |= {"trusted_proxies": 1, "drain_s": 0.2, "threads": 1}
        with Server(**shared) as one, Server(**shared) as two, nginx(one.port, two.port) as front:
            with requests.get(f"{front}/?length=65000&stream=1", stream=True) as endless:
                lines = endless.iter_lines(1)
                assert next(lines).startswith(b"data: ")
                assert one.occupancy()[0] + two.occupancy()[0] == 1
            wait_until(lambda: one.occupancy() == two.occupancy() == (0, 0))

            before = wait_until(lambda: 0 < spent(url) < 65000 and spent(url))

            def ask(number):
                if number == 40:
                    one.process.terminate()
                reply = requests.post(front, json={"length": 300}, timeout=120)
                # nginx answers for a connection that the instance had not accepted yet.
                return {"error": {"code": 502}} if reply.status_code == 502 else reply.json()

            with ThreadPoolExecutor(8) as pool:
                replies = list(pool.map(ask, range(120)))
            outcomes = [each.get("finish_reason") or each["error"]["code"] for each in replies]
            used = sum(each["usage"]["total_tokens"] for each in replies if "usage" in each)
            wait_until(lambda: spent(url) == before + used, 10)
            assert set(outcomes) <= {"length", "shutdown", "shutting_down", 502}
            assert outcomes.count("length") > 100 and one.process.wait(30) == 0
