"""Bounds what slow or large clients cost a worker, where gunicorn reads and writes."""

import contextlib
import errno
import re
import socket
import time
from collections.abc import Iterator
from typing import Any

from gunicorn.http import errors
from gunicorn.http.parser import Parser
from gunicorn.http.unreader import SocketUnreader
from gunicorn.http.wsgi import Response

from gpt2run.client.errors import ApiError
from gpt2run.web.http.body import MOST_BODY_BYTES
from gpt2run.web.http.budget import Account, give_way, large_accounts

READ_TIMEOUT_S = 10.0  # for a whole request, from its first byte
WRITE_TIMEOUT_S = 60  # for a client that has stopped reading
LAST_CALL_S = 0.5  # for an idle connection to send a request, once the worker is leaving
MOST_WIRE_BYTES = 3 * MOST_BODY_BYTES  # with its head and its chunks' framing
CROWD = 64  # connections that wait for their clients, or hold large requests


class _Incoming:
    """One request's bytes so far."""

    def __init__(self) -> None:
        self.account, self.received = Account(), 0
        self.due_at: float | None = None
        self.discarding = False  # the rest of a body that was answered without being read


def _size_with_body(start: bytes) -> int:
    """Of a request that begins so, or 0 unless its client is sure to send that much unasked."""
    head, found, _ = start.lower().partition(b"\r\n\r\n")
    length = re.search(rb"\r\ncontent-length: *(\d{1,9})(?:\r|$)", head)
    if not (found and length) or int(length[1]) > MOST_BODY_BYTES or b"\r\nexpect:" in head:
        return 0
    return len(head + found) + int(length[1])


def _late() -> ApiError:
    message = f"the request did not arrive whole within {READ_TIMEOUT_S:g} s"
    return ApiError(message, code="request_timeout")


class Connections:
    """Only so many may wait for their clients. Past that, the one that has waited longest goes."""

    def __init__(self, most_waiting: int) -> None:
        self._most_waiting = most_waiting
        self._waiting: dict[socket.socket, tuple[int, float | None]] = {}  # how to shut, idle since

    def install(self, worker: Any) -> None:
        next_request, finish_body = Parser.__next__, Parser.finish_body
        write, handle_request = Response.write, worker.handle_request

        def read_head(parser: Any) -> Any:
            incoming = parser.unreader.incoming = _Incoming()
            try:
                request = next_request(parser)
            except BaseException:
                incoming.account.close()
                raise
            request.body.account = incoming.account  # which is how the app gets it
            return request

        def discard_body(parser: Any, *arguments: Any, **options: Any) -> bool:
            own, parser.unreader.incoming = parser.unreader.incoming, _Incoming()
            parser.unreader.incoming.discarding = True
            try:
                return bool(finish_body(parser, *arguments, **options))
            except (ApiError, OSError, errors.ParseException):
                return False
            finally:
                parser.unreader.incoming = own

        def serve(*arguments: Any) -> Any:
            request = next(each for each in arguments if hasattr(each, "body"))
            with contextlib.closing(request.body.account):
                return handle_request(*arguments)

        def write_within_limits(response: Any, data: bytes) -> None:
            response.sock.settimeout(WRITE_TIMEOUT_S)
            with self._waiting_for(response.sock, socket.SHUT_RDWR):
                try:
                    write(response, data)
                except OSError:
                    raise ConnectionResetError(errno.ECONNRESET, "it stopped reading") from None

        Parser.__next__, Parser.finish_body = read_head, discard_body
        SocketUnreader.chunk = lambda unreader, _=None: self._read(unreader.sock, unreader.incoming)
        Response.write, worker.handle_request = write_within_limits, serve

    def close_idle(self) -> None:
        for client, (_, idle_since) in self._waiting.copy().items():
            if idle_since and time.monotonic() - idle_since > LAST_CALL_S:
                self._shut(client)

    def _read(self, client: socket.socket, incoming: _Incoming) -> bytes:
        """In a crowd, a body is awaited here, since parsing and routing cost ten times as much."""
        is_first, pieces = not incoming.received, [self._read_once(client, incoming)]
        if is_first and not incoming.discarding and len(self._waiting) + large_accounts() > CROWD:
            whole = _size_with_body(pieces[0])
            while pieces[-1] and incoming.received < whole:
                pieces.append(self._read_once(client, incoming))
        return b"".join(pieces)

    def _read_once(self, client: socket.socket, incoming: _Incoming) -> bytes:
        if incoming.discarding and not incoming.due_at:
            incoming.due_at = time.monotonic() + READ_TIMEOUT_S
        if incoming.received > 2**14:
            give_way()
        left_s = incoming.due_at and incoming.due_at - time.monotonic()
        if left_s is not None and left_s <= 0:
            raise _late()
        client.settimeout(left_s)
        with self._waiting_for(client, socket.SHUT_RD, idle=not incoming.due_at):
            try:
                data = client.recv(2**16 if incoming.discarding else 2**14)
            except TimeoutError:
                raise _late() from None
            except OSError:
                if client in self._waiting:
                    raise
                data = b""  # gevent raises where a thread would see the end
            if not data and incoming.due_at and client not in self._waiting:
                raise ApiError("too many requests were arriving slowly", code="request_timeout")
        incoming.due_at = incoming.due_at or time.monotonic() + READ_TIMEOUT_S
        incoming.received += len(data)
        if not incoming.discarding:
            if incoming.received > MOST_WIRE_BYTES:
                message = f"a request may take at most {MOST_WIRE_BYTES} bytes, framing included"
                raise ApiError(message, code="body_too_large")
            incoming.account.take(2 * len(data))  # gunicorn copies what it has read
        return data

    @contextlib.contextmanager
    def _waiting_for(self, client: socket.socket, how: int, idle: bool = False) -> Iterator[None]:
        if len(self._waiting) >= self._most_waiting:
            self._shut(next(iter(self._waiting.copy())))
        self._waiting[client] = how, time.monotonic() if idle else None
        try:
            yield
        finally:
            self._waiting.pop(client, None)

    def _shut(self, client: socket.socket) -> None:
        with contextlib.suppress(KeyError, OSError):
            client.shutdown(self._waiting.pop(client)[0])
