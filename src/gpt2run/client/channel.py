"""A worker's side of the runner's socket.

`socket` and `select` are looked up at each call, so it does not matter when gevent patches them.
"""

import contextlib
import os
import select
import socket
import threading
from collections import deque
from typing import Self, TypeVar

from gpt2run.engine.types import Refused
from gpt2run.wire import SOCKET_VARIABLE, Declined, Message, Unframer, frame

M = TypeVar("M", bound=Message)

ANSWER_TIMEOUT_S = 30
LOOK_EVERY_S = 0.25
_TCP_ESTABLISHED = 1

_kept: dict[object, "Channel"] = {}


class RunnerGone(Exception):
    """The runner is not there, or does not answer."""


class ClientLeft(Exception):
    """The HTTP client closed its connection."""


class Channel:
    """Messages over a connected socket."""

    def __init__(self, connected: socket.socket) -> None:
        self.socket = connected
        self._unframer = Unframer()
        self._sending = threading.Lock()
        self._inbox: deque[Message] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.socket.close()

    def send(self, message: Message) -> None:
        try:
            with self._sending:
                self.socket.sendall(frame(message))
        except OSError:
            raise RunnerGone("the model's process has stopped") from None

    def offer(self, message: Message) -> None:
        """Sends a short message, unless the other end has many that it has not read."""
        if select.select([], [self.socket], [], 0)[1]:
            self.send(message)

    def receive(
        self, timeout_s: float | None, client: socket.socket | None = None
    ) -> Message | None:
        """None if the time runs out. Raises `ClientLeft` as soon as `client` hangs up."""
        pipelined = False  # it has sent more, so its socket stays readable whether or not it leaves
        while not self._inbox:
            poller = select.poll()
            poller.register(self.socket.fileno(), select.POLLIN)
            if client and not pipelined:
                poller.register(client.fileno(), select.POLLIN)
            wait_s = LOOK_EVERY_S if pipelined else timeout_s
            ready = [fd for fd, _ in poller.poll(None if wait_s is None else wait_s * 1000)]
            if not ready and not pipelined:
                return None
            if self.socket.fileno() in ready:
                self._read()
            if client and (pipelined or client.fileno() in ready):
                _require_open(client)
                pipelined = timeout_s is None
                client = client if pipelined else None
        return self._inbox.popleft()

    def expect(
        self, kind: type[M], timeout_s: float | None, client: socket.socket | None = None
    ) -> M:
        """The next message. Raises `Refused` if the runner declines."""
        message = self.receive(timeout_s, client)
        if isinstance(message, Declined):
            raise Refused(message.refusal)
        if not isinstance(message, kind):
            raise RunnerGone("the model's process does not answer")
        return message

    def _read(self) -> None:
        try:
            data = self.socket.recv(2**16)
        except OSError:
            data = b""
        if not data:
            raise RunnerGone("the model's process has stopped")
        self._inbox += self._unframer.feed(data)


def connect(address: str | None = None) -> Channel:
    """To the runner at that socket's path, or else to the one that gunicorn's master started."""
    path = address or os.environ.get(SOCKET_VARIABLE)
    if not path:
        raise RunnerGone(
            "no model is loaded: run `gpt2run serve`, or give gunicorn "
            "`-c python:gpt2run.server.gunicorn_conf`"
        )
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(path)
    except OSError:
        connection.close()
        raise RunnerGone("the model's process has stopped") from None
    return Channel(connection)


def ask(
    question: Message,
    answer: type[M],
    timeout_s: float = ANSWER_TIMEOUT_S,
    address: str | None = None,
) -> M:
    with connect(address) as channel:
        channel.send(question)
        return channel.expect(answer, timeout_s)


def tell(message: Message) -> None:
    """On a connection that this process keeps, since opening one costs more than a refusal."""
    key = os.getpid(), os.environ.get(SOCKET_VARIABLE)
    try:
        if key not in _kept:
            _kept[key] = connect()
        _kept[key].send(message)
    except RunnerGone:
        if lost := _kept.pop(key, None):
            lost.close()


def _require_open(client: socket.socket) -> None:
    with contextlib.suppress(AttributeError, OSError):  # only Linux can tell, and only for TCP
        if client.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] != _TCP_ESTABLISHED:
            raise ClientLeft
    try:
        if client.recv(1, socket.MSG_PEEK):
            return
    except ValueError:  # TLS sockets cannot peek
        return
    except OSError:
        pass
    raise ClientLeft
