"""The rate limit that all instances share, in Redis. Serving never depends on its answer."""

import asyncio
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from limits import RateLimitItem
from limits.storage import RedisStorage

from gpt2run.engine.types import Job, Refused
from gpt2run.errors import UserError
from gpt2run.runner.rate_limit import RateLimit, Settle, limited

log = logging.getLogger(__name__)

T = TypeVar("T")
Reservation = list[tuple[RateLimitItem, str, float]]  # with its key, and when its window ends

TIMEOUT_S = 0.25
RETRY_AFTER_S = 5


class SharedRateLimit(RateLimit):
    """Redis charges a job all that it could use, and gives back what it did not.

    The instance counts for itself as well, which is the limit while Redis does not answer.
    """

    def __init__(self, rates: str | None, url: str) -> None:
        super().__init__(rates)
        self._service = os.environ.get("K_SERVICE", "gpt2run")  # services can share one Redis
        self._threads = ThreadPoolExecutor(4)
        try:  # which does not connect yet
            self._storage = RedisStorage(
                url, socket_timeout=TIMEOUT_S, socket_connect_timeout=TIMEOUT_S
            )
        except ValueError:
            raise UserError("--rate-limit-store is not a valid Redis URL") from None
        self._retry_at = 0.0
        self._threads.submit(self._guarded, lambda storage: storage.get(self._service))

    async def reserve(self, job: Job) -> Settle:
        settle_here = await super().reserve(job)
        try:
            reservation = await self._reserve_in_store(job)
        except BaseException:
            settle_here(0)
            raise

        def settle(used: int) -> None:
            settle_here(used)
            self._refund_later(reservation, job.most_tokens - used)

        return settle

    async def _reserve_in_store(self, job: Job) -> Reservation:
        """Raises `Refused` if the client is over the limit. Empty if Redis cannot say."""
        if time.monotonic() < self._retry_at:
            return []
        call = self._threads.submit(self._guarded, lambda storage: self._charge(storage, job))
        try:
            # Python 3.11's `wait_for` loses a cancellation that comes together with the answer.
            async with asyncio.timeout(TIMEOUT_S):
                return await asyncio.wrap_future(call) or []
        except (TimeoutError, asyncio.CancelledError) as error:
            call.add_done_callback(lambda call: self._abandon(call, job))
            if isinstance(error, asyncio.CancelledError):
                raise
            self._fail(f"no answer within {TIMEOUT_S:g} s")
            return []

    def _refund_later(self, reservation: Reservation, unused: int) -> None:
        if reservation and unused:
            self._threads.submit(self._guarded, lambda to: _refund(to, reservation, unused))

    def _abandon(self, call: "Future[Reservation | None]", job: Job) -> None:
        if not call.cancelled() and not call.exception():
            self._refund_later(call.result() or [], job.most_tokens)

    def _charge(self, storage: RedisStorage, job: Job) -> Reservation:
        cost, reservation = job.most_tokens, Reservation()
        for rate in self._rates:
            key = rate.key_for(self._service, job.client)
            total = storage.incr(key, rate.get_expiry(), cost)
            reservation.append((rate, key, ends_at := storage.get_expiry(key)))
            if total > rate.amount:
                _refund(storage, reservation, cost)
                raise limited(rate, cost, ends_at - time.time())
        return reservation

    def _guarded(self, work: Callable[[RedisStorage], T]) -> T | None:
        if time.monotonic() < self._retry_at:
            return None
        try:
            result = work(self._storage)
        except Refused:
            self._succeed()
            raise
        except Exception as error:
            self._fail(type(error).__name__)  # its text may hold the URL, and so a password
            return None
        self._succeed()
        return result

    def _succeed(self) -> None:
        if self.store_down and time.monotonic() >= self._retry_at:
            self.store_down = False
            log.info("The rate limit's store answers again")

    def _fail(self, cause: str) -> None:
        self._retry_at = time.monotonic() + RETRY_AFTER_S
        # The loop's timeout and the socket's come together, and logging lets the other thread in.
        was_down, self.store_down = self.store_down, True
        if not was_down:
            log.warning("the rate limit's store is down (%s), so limits are per instance", cause)


def _refund(storage: RedisStorage, reservation: Reservation, tokens: int) -> None:
    for rate, key, ends_at in reservation:
        if time.time() < ends_at - 1:  # Redis gives whole seconds, and a later window owes nothing
            storage.incr(key, rate.get_expiry(), -tokens)
