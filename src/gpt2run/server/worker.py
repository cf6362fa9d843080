"""Adjusts a gunicorn worker, of either kind, where gunicorn has no setting for what is needed."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# A proxy must be the one to close an idle connection, or a request that it sends just then gets
# 502. Knative's keeps one for 90 s, and Google's load balancer for 600 s.
KEEP_ALIVE_S = 620
LAST_CALL_S = 0.5  # for a connection to finish sending its request, once the worker is leaving


def adjust(worker: Any) -> None:
    """Idle connections would otherwise hold up the worker's exit."""
    if hasattr(worker, "timeout_ctx"):
        _GeventConnections(worker)
        return
    close_expired = worker.murder_keepalived

    def close_idle() -> None:
        for connection in () if worker.alive else worker.keepalived_conns:
            connection.timeout = 0
        close_expired()

    worker.murder_keepalived = close_idle


class _GeventConnections:
    """Those that wait for a request's head, the oldest first."""

    def __init__(self, worker: Any) -> None:
        self._worker, self._notify = worker, worker.notify
        self._waiting: dict[Any, tuple[Any, float]] = {}  # a timeout and its start, by greenlet
        worker.timeout_ctx, worker.notify = self._waiting_for_head, self._every_second

    @contextmanager
    def _waiting_for_head(self) -> Iterator[None]:
        import gevent

        # An idle connection must never keep a new one out.
        if len(self._waiting) >= self._worker.worker_connections // 2:
            self._close(next(iter(self._waiting)))
        with gevent.Timeout(self._worker.cfg.keepalive, False) as timeout:
            self._waiting[gevent.getcurrent()] = timeout, time.monotonic()
            try:
                yield
            finally:
                self._waiting.pop(gevent.getcurrent(), None)

    def _every_second(self) -> None:
        self._notify()
        for greenlet, (_, since) in [] if self._worker.alive else list(self._waiting.items()):
            if time.monotonic() - since > LAST_CALL_S:
                self._close(greenlet)

    def _close(self, greenlet: Any) -> None:
        import gevent

        timeout, _ = self._waiting.pop(greenlet)
        gevent.get_hub().loop.run_callback(lambda: timeout.pending and greenlet.throw(timeout))
