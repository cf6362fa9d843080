"""Slow, large and malformed requests, unread replies and signals, on real gunicorn."""

import json
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpt2run.web.http.budget import BUDGET_BYTES
from tests.server.test_faults import ENDLESS, command, occupy, reply_of  # noqa: F401
from tests.support.server import Server, wait_until

pytestmark = pytest.mark.slow


def upload(size, sent=b"", path="/generate"):
    return f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {size}\r\n\r\n".encode() + sent


def code_of(connection):
    status, body = reply_of(connection)
    return status, json.loads(body)["error"]["code"]


@pytest.fixture(scope="module")
def server(slow_model):
    with Server(model=slow_model) as server:
        yield server


@pytest.mark.parametrize(
    ("head", "status"),
    [
        ("GET / HTTP/1.1\r\nAuthorization Bearer SECRET", 400),
        ("GET /?prefix=my SECRET text HTTP/1.1", 400),
        ("GET /?prefix=" + "SECRET" * 44_000 + " HTTP/1.1", 414),
        ("GET / HTTP/1.1\r\nX: " + "SECRET" * 2000, 431),
    ],
    ids=["no colon", "space", "long line", "long header"],
)
def test_a_malformed_request_gets_json_and_is_not_logged(server, head, status):
    assert code_of(server.send(f"{head}\r\nHost: x\r\n\r\n".encode()))[0] == status
    assert "SECRET" not in server.log


def test_stalled_requests_never_keep_others_out(command, tiny_model):  # noqa: F811
    with Server(command, model=tiny_model, max_queue=0) as server:
        count = 200 if "gthread" in command else 700
        stalled = [server.send(upload(100, b"{")) for _ in range(count)]
        assert server.generate(length=2)["finish_reason"] == "length"
        assert code_of(stalled[0]) == (408, "request_timeout")
        body = b'{"length": 1}'
        in_two_parts = server.send(upload(len(body)))
        server.get("/health")
        in_two_parts.sendall(body)
        assert reply_of(in_two_parts)[0] == 200
        for each in stalled:
            each.close()


def test_uploads_share_one_budget_and_small_requests_still_pass(server):
    def send(_):
        try:
            return server.send(upload(2**20, b" " * (2**20 - 1)))
        except OSError:
            return None

    uploads = list(filter(None, map(send, range(BUDGET_BYTES // 2**21 + 2))))
    wait_until(lambda: " 429 overloaded" in server.log)
    assert server.generate(length=2)["finish_reason"] == "length"
    for each in uploads:
        each.close()
    wait_until(lambda: server.post("/", json={"length": 1, "unused": " " * 10**6}).ok)


def test_a_body_that_would_parse_into_too_much_is_refused(server):
    reply = server.post("/", data='{"unused": [' + "[{}]," * 200_000 + "0]}")
    assert (reply.status_code, "opening brackets" in reply.text) == (413, True)


def test_unread_replies_count_against_the_budget_until_their_clients_leave(tiny_model):
    fields = {"prefix": "x" * 100_000, "nsamples": 16, "length": 0}
    with Server(model=tiny_model) as own:
        body = json.dumps(fields).encode()
        unread = []
        for _ in range(20):
            unread.append(own.send(upload(len(body), body)))
            if b" 429 " in unread[-1].recv(20):
                break
        assert 2 < len(unread) < 20
        assert own.generate(length=2)["finish_reason"] == "length"
        for each in unread:
            each.close()
        texts = wait_until(lambda: own.post("/", json=fields).json().get("texts"))
        assert texts == [fields["prefix"]] * 16


def test_a_long_text_is_detokenized_whole(server):
    text = 'é😀"\\\n' * 6000
    tokens = server.post("/tokenize", json={"prompt": text}).json()["tokens"]
    assert server.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": text}


def test_a_body_in_tiny_chunks_is_read_until_its_framing_is_too_large(server):
    head = b"POST / HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n"
    body = b"".join(b"1\r\n%c\r\n" % byte for byte in b'{"length": 1}' + b" " * 20_000)
    assert reply_of(server.send(head + body + b"0\r\n\r\n"))[0] == 200
    padded = b"1;%s\r\n \r\n" % (b"x" * 4000)
    assert code_of(server.send(head + padded * 790)) == (413, "body_too_large")


@pytest.mark.parametrize("more", [b"\r\n", b"GET /health HTTP/1.1\r\n\r\n"])
def test_a_client_that_sends_more_and_leaves_frees_its_slot(server, more):
    [client] = occupy(server, ENDLESS)
    client.sendall(more)
    server.get("/health")
    client.shutdown(socket.SHUT_RDWR)
    client.close()
    wait_until(lambda: server.occupancy() == (0, 0), 5)


@pytest.mark.alone
def test_sighup_loses_no_request(command, slow_model):  # noqa: F811
    with Server(command, model=slow_model, drain_s=0) as server, ThreadPoolExecutor() as pool:
        [old] = server.workers
        fields = {"length": 65000, "nsamples": 4}
        running = pool.submit(
            server.post, "/", json=fields | {"stream": True}, stream=True
        ).result()
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: len(server.workers) == 2)
        with pytest.raises(Exception, match="timeout"):
            old.wait(5)  # gunicorn itself would end it after two seconds
        assert server.occupancy() == (4, 0)
        running.close()
        wait_until(lambda: old not in server.processes())
        assert server.get("/metrics").text.count('outcome="client_left",route="/"} 1.0') == 1


@pytest.mark.parametrize("cut", [False, True], ids=["overwritten", "cut short"])
def test_weights_changed_in_place_end_the_server_with_the_cause(tiny_bundles, tmp_path, cut):
    bundle = shutil.copytree(tiny_bundles["int8"], tmp_path / "bundle")
    with Server(model=bundle) as server:
        with (bundle / "weights.bin").open("wb" if cut else "r+b") as file:
            file.write(b"\0" * 40_000)
        assert server.post("/", json={"length": 5, "prefix": "\0"}).status_code == 503
        assert server.process.wait(30) == 1
        assert "changed in place" in server.log and "want of memory" not in server.log
