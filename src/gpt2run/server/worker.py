"""Adjusts a gunicorn worker, of either kind, where gunicorn has no setting for what is needed."""

import contextlib
import http
import json
import logging
import socket
from typing import Any

from gunicorn.http import errors

from gpt2run.client.errors import ApiError
from gpt2run.server.connections import Connections

log = logging.getLogger(__name__)

# A proxy must be the one to close an idle connection, or a request that it sends just then gets
# 502. Knative's keeps one for 90 s, and Google's load balancer for 600 s.
KEEP_ALIVE_S = 620
# What the kernel holds for a client that does not read counts against the container's memory.
SEND_BUFFER_BYTES = 2**15


def adjust(worker: Any) -> None:
    # After SIGHUP it finishes its requests. At a shutdown, the master's own limit still ends it.
    worker.cfg.set("graceful_timeout", 2**20)
    worker.handle_error = _answer_malformed
    for listener in worker.sockets:
        listener.sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
    gevent = hasattr(worker, "timeout_ctx")
    connections = Connections((worker.worker_connections if gevent else worker.cfg.threads) // 2)
    connections.install(worker)
    notify = worker.notify

    def every_second() -> None:
        notify()
        if not worker.alive:  # idle connections would hold up its exit
            connections.close_idle()

    worker.notify = every_second


def _answer_malformed(_request: Any, client: socket.socket, _peer: Any, error: Exception) -> None:
    """gunicorn would log the offending line, which may hold a key, and answer in HTML."""
    match error:
        case ApiError():
            failure = error
        case errors.LimitRequestLine():
            failure = ApiError("the URL is too long; send a POST", code="url_too_long")
        case errors.LimitRequestHeaders():
            failure = ApiError("the headers are too large", code="headers_too_large")
        case errors.ParseException() | OSError():
            hint = "percent-encode spaces in the URL, and write each header as `Name: value`"
            failure = ApiError(f"the request is not valid HTTP ({type(error).__name__}); {hint}")
        case _:
            log.error("a connection failed", exc_info=error)
            failure = ApiError("the server failed; its log has the cause", code="internal_error")
    log.info("Refused a request before its route: %s", failure)
    body = json.dumps(failure.body())
    headers = failure.headers | {"Content-Type": "application/json", "Connection": "close"}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    status = f"HTTP/1.1 {failure.status} {http.HTTPStatus(failure.status).phrase}"
    with contextlib.suppress(OSError):
        client.settimeout(0)
        client.send(f"{status}\r\n{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
