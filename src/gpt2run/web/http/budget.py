"""One budget for the memory of a worker's requests and unread replies, and turns for heavy work."""

import functools
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from gpt2run.client.errors import ApiError

BUDGET_BYTES = 24 * 2**20
# A request that holds no more than this is never refused. The connections' limit bounds them all.
SMALL_BYTES = 2**15

_held: dict["Account", int] = {}


class Account:
    """What one request holds. One that is alone may pass the budget, within its own limits."""

    def __init__(self) -> None:
        self.bytes = 0

    @property
    def large(self) -> bool:
        return self.bytes > SMALL_BYTES

    def take(self, size: int) -> None:
        self.bytes += size
        if self.large:
            _held[self] = self.bytes
            if size > 0 and len(_held) > 1 and sum(_held.copy().values()) > BUDGET_BYTES:
                self.take(-size)
                message = "the server is busy with other large requests and replies"
                raise ApiError(message, code="overloaded", retry_after_s=1)
        else:
            _held.pop(self, None)

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        self.take(size)
        try:
            yield
        finally:
            self.take(-size)

    def close(self) -> None:
        self.take(-self.bytes)


def large_accounts() -> int:
    return len(_held)


def give_way() -> None:
    """Call this before each slice of heavy work. Small requests then wait for one slice at most."""
    with _turn(os.getpid()):
        time.sleep(0.001)


@functools.cache
def _turn(_process: int) -> threading.Lock:
    """Made at first use, which is after gevent has patched the worker."""
    return threading.Lock()
