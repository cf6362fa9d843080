"""Processes that die, stall or pause, and clients that misbehave, against real gunicorn."""

import errno
import http.client
import json
import select
import signal
import socket
import time

import pytest

from gpt2run.client.channel import Channel
from gpt2run.wire import Beat
from tests.support.server import GPT2RUN, GUNICORN, Server, wait_until

ENDLESS = "length=65000"

pytestmark = pytest.mark.slow


def reply_of(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    with connection:
        return reply.status, reply.read().decode()


@pytest.fixture(
    params=[[*GPT2RUN, "serve"], [*GUNICORN, "-k", "gthread", "app:app"]], ids=["gevent", "gthread"]
)
def command(request):
    return request.param


@pytest.fixture
def server(slow_model):
    with Server(model=slow_model, max_batch=2, stall_s=3, drain_s=1, threads=1) as running:
        yield running


def occupy(server, *queries):
    clients = [server.begin(query) for query in queries]
    wait_until(lambda: sum(server.occupancy()) == len(queries))
    return clients


@pytest.mark.alone
@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_a_dead_or_stalled_runner_fails_open_requests_and_the_container(server, fault):
    whole, streamed = occupy(server, ENDLESS, ENDLESS + "&stream=true")
    getattr(server.runner, fault)()
    status, body = reply_of(whole)
    assert (status, json.loads(body)["error"]["code"]) == (503, "unavailable")
    status, body = reply_of(streamed)
    assert status == 200
    assert "error" in json.loads(body.strip().split("\n\n")[-1].removeprefix("data: "))
    assert server.process.wait(30) == 1
    assert ("want of memory" if fault == "kill" else "no step in 3 s") in server.log
    assert not server.processes()


@pytest.mark.alone
def test_a_step_that_hangs_ends_the_container_even_when_its_client_has_left(slow_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import time\nfrom gpt2run.engine.kv_budget import KvBudget, Release\n"
        "KvBudget.take_changes = lambda _: [Release('slow', 0, 0)]\n"
        "Release.apply = lambda *_: time.sleep(1000)\n"
    )
    with Server(model=slow_model, stall_s=3, env={"PYTHONPATH": str(tmp_path)}) as server:
        occupy(server, ENDLESS)[0].close()
        assert server.process.wait(30) == 1
        assert "no step in 3 s" in server.log


def test_heartbeats_that_no_one_reads_never_block():
    ours, theirs = socket.socketpair()
    ours.settimeout(5)
    with Channel(ours) as runner, Channel(theirs) as master:
        for _ in range(10_000):
            runner.offer(Beat())
        assert master.receive(0) == Beat()


def test_health_fails_while_the_runner_does_not_answer(slow_model):
    with Server(model=slow_model) as server:
        server.runner.suspend()
        assert server.get("/health").status_code == 503
        server.runner.resume()
        assert server.get("/health").status_code == 200


@pytest.mark.alone
def test_idling_or_a_pause_of_the_whole_container_is_no_stall(server):
    time.sleep(4.5)
    (client,) = occupy(server, ENDLESS)
    processes = server.processes()
    for process in processes:
        process.suspend()
    time.sleep(5)
    for process in processes:
        process.resume()
    time.sleep(1.5)
    assert server.occupancy() == (1, 0)
    assert set(server.processes()) == set(processes)
    client.close()


def test_a_killed_worker_frees_its_slots_and_a_killed_master_leaves_nothing(server):
    clients = occupy(server, ENDLESS, ENDLESS, ENDLESS)
    server.workers[0].kill()
    wait_until(lambda: server.occupancy() == (0, 0), 20)
    assert server.generate(length=2)["finish_reason"] == "length"
    server.processes()
    server.process.kill()
    wait_until(lambda: not server.processes())
    for client in clients:
        client.close()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_drain_answers_every_request_with_what_it_has(command, slow_model, number):
    with Server(command, model=slow_model, max_batch=2, drain_s=1) as server:
        idle = server.begin("length=1")
        idle.recv(1)
        clients = occupy(server, ENDLESS, ENDLESS, ENDLESS)
        for process in server.workers if number == signal.SIGINT else []:  # as a terminal does
            process.send_signal(number)
        server.process.send_signal(number)
        # Threads may take the requests in any order, so any one of them may be the one that waits.
        statuses, bodies = zip(*sorted(map(reply_of, clients)), strict=True)
        *replies, queued = map(json.loads, bodies)
        assert (statuses, queued["error"]["code"]) == ((200, 200, 503), "shutting_down")
        assert {reply["finish_reason"] for reply in replies} == {"shutdown"}
        assert sum(reply["usage"]["completion_tokens"] > 0 for reply in replies) == 2
        assert server.process.wait(30) == 0
        idle.close()


def test_the_port_closes_as_a_drain_begins_so_that_a_proxy_tries_another_instance(
    command, slow_model
):
    def is_refused():
        with socket.socket() as trial:
            return trial.connect_ex(("127.0.0.1", server.port)) == errno.ECONNREFUSED

    with Server(command, model=slow_model, drain_s=60) as server:
        (running,) = occupy(server, ENDLESS)
        server.process.terminate()
        wait_until(is_refused, 10)
        assert not select.select([running], [], [], 0)[0]
        running.close()
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log


@pytest.mark.alone
def test_slow_clients_hold_no_slot_and_delay_no_one(command, slow_model):
    start = b'POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 90\r\n\r\n{"length": 1}'
    with Server(command, model=slow_model, max_batch=1, max_queue=0) as server:
        stalled, cut_off = server.send(start), server.send(start)
        cut_off.shutdown(socket.SHUT_WR)
        status, body = reply_of(cut_off)
        assert (status, "broke off" in body) == (400, True)

        never_reads = server.begin("length=3000&stream=true")
        never_reads.recv(1)
        wait_until(lambda: server.occupancy() == (0, 0))
        assert server.generate(length=1)["finish_reason"] == "length"
        assert reply_of(stalled)[0] == 408
        never_reads.close()


def test_a_client_that_leaves_frees_its_place_running_streaming_or_queued(server):
    running, streaming, queued = occupy(server, ENDLESS, ENDLESS + "&stream=1", ENDLESS)
    wait_until(lambda: server.occupancy() == (2, 1))
    for left, client in enumerate((queued, streaming, running), 1):
        client.close()
        wait_until(lambda: sum(server.occupancy()) == 3 - left, 10)  # noqa: B023


def test_a_stop_string_ends_the_computation(server):
    stop = server.generate(seed=1, length=30)["text"][-2:]
    assert server.generate(seed=1, length=65000, truncate=stop)["finish_reason"] == "stop"
    wait_until(lambda: server.occupancy() == (0, 0), 10)


@pytest.mark.alone
def test_an_idle_connection_outlasts_a_proxys_patience_but_not_a_drain(command, tiny_model):
    with Server(command, model=tiny_model, drain_s=60) as server:
        connection = http.client.HTTPConnection("127.0.0.1", server.port)
        for pause_s in (0, 4):  # gunicorn's own limit is 2 s
            time.sleep(pause_s)
            connection.request("GET", "/health")
            assert b"ok" in connection.getresponse().read()
        server.process.terminate()
        assert server.process.wait(30) == 0
        connection.close()


def test_idle_connections_never_keep_a_new_one_out(tiny_model):
    command = [*GUNICORN, "--worker-connections=8", "app:app"]
    with Server(command, model=tiny_model, max_batch=1, max_queue=0) as server:
        idle = [server.send(b"GET /hea") for _ in range(100)]
        assert server.generate(length=1)["finish_reason"] == "length"
        assert reply_of(idle[0])[0] == 408
        for connection in idle:
            connection.close()


@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGSEGV, "Segmentation fault"), (signal.SIGILL, "this CPU lacks")]
)
def test_a_crash_is_not_blamed_on_memory(tiny_model, number, cause):
    with Server(model=tiny_model) as server:
        server.runner.send_signal(number)
        assert server.process.wait(30) == 1
        assert cause in server.log and "want of memory" not in server.log
