"""Takes jobs from the event loop to the engine's thread, and their tokens back."""

import asyncio
import logging
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from msgspec import structs

from gpt2run import wire
from gpt2run.engine.admission.costs import Costs, calibrate
from gpt2run.engine.loop import Engine, Limits, Timing
from gpt2run.engine.sequence import SequenceGroup
from gpt2run.engine.types import Job, Refusal, Update
from gpt2run.runner.catalogue import Catalogue
from gpt2run.runner.constraint_compiler import ConstraintCompiler
from gpt2run.runner.loader import Loader
from gpt2run.runner.metrics import Metrics
from gpt2run.runner.rate_limit import RateLimit, Settle

if TYPE_CHECKING:
    from gpt2run.settings import Settings

log = logging.getLogger(__name__)

ROUNDS_COUNTED_TOGETHER = 16

Send = Callable[[wire.Message], None]


class _Owner(NamedTuple):
    send: Send
    settle: Settle


class Dispatcher:
    def __init__(self, catalogue: Catalogue, settings: "Settings") -> None:
        """The default model must have been fetched."""
        self.catalogue, self.facts = catalogue, catalogue.facts
        self.engine = _warm_engine(catalogue, settings)
        self._rate_limit = _rate_limit(settings)
        self.metrics = Metrics(self.engine, self._rate_limit, self.facts, catalogue.memory_limit)
        self.metrics.loaded(catalogue.default)
        places = catalogue.plan.max_batch + settings.max_queue
        self.loader = Loader(catalogue, self.engine, self.metrics, most_waiting=places)
        self.compiler = ConstraintCompiler(catalogue, self.loader)
        self._owners: dict[SequenceGroup, _Owner] = {}
        log.info(
            "Loaded %(source)s: %(precision)s on the %(device)s (%(kernels)s), "
            "%(threads)d threads, batches of up to %(max_batch)d",
            self.facts,
        )

    def step_for_ever(self, loop: asyncio.AbstractEventLoop) -> None:
        def decline(group: SequenceGroup, refusal: Refusal) -> None:
            loop.call_soon_threadsafe(self._send, group, wire.Declined(refusal))

        if sys.platform == "linux":  # where this affects one thread; pool.cc does the same
            os.nice(10)  # refusals and probes go first
        uncounted: list[list[Timing]] = []
        while True:
            self.engine.wait_for_work()
            progress = self.engine.run_round()
            # A step leaves the CPU's caches cold, so counting many rounds at once is far cheaper.
            uncounted.append(progress.timings)
            if progress.reports or self.engine.idle or len(uncounted) >= ROUNDS_COUNTED_TOGETHER:
                for timings in uncounted:
                    self.metrics.stepped(timings)
                uncounted.clear()
            if progress.reports:
                loop.call_soon_threadsafe(self._deliver, progress.reports)
            if progress.load:
                self.loader.open_later(progress.load, progress.evicted, decline)

    def knock(self, client: str) -> None:
        """Raises `Refused` if every request of this client would be."""
        self._rate_limit.require(client)
        self.engine.gate.require_a_place(client)

    async def submit(self, job: Job, send: Send) -> SequenceGroup:
        started_at = time.monotonic()
        card = await self.loader.model_for(job)
        settle = await self._rate_limit.reserve(job)
        try:
            guides = None
            if job.constraints:
                # The gate decides later, but a full server should refuse without compiling.
                self.engine.gate.require_a_place(job.client)
                guides = await self.compiler.guides(job)
            job = structs.replace(job, elapsed_s=job.elapsed_s + time.monotonic() - started_at)
            group = self.engine.submit(job, card, guides)
        except BaseException:
            settle(0)
            raise
        self._owners[group] = _Owner(send, settle)
        return group

    def release(self, group: SequenceGroup) -> None:
        """Its connection has closed, whether or not it had finished."""
        self.engine.cancel(group)
        self._owners.pop(group).settle(group.tokens_used)
        self.metrics.finished(group)

    def status(self) -> wire.Status:
        running, waiting = self.engine.occupancy()
        return wire.Status(not self.engine.gate.closed, running, waiting, self.facts)

    def _deliver(self, reports: list[tuple[SequenceGroup, Update]]) -> None:
        by_group: defaultdict[SequenceGroup, list[Update]] = defaultdict(list)
        for group, update in reports:
            by_group[group].append(update)
        for group, updates in by_group.items():
            self._send(group, wire.Updates(updates))

    def _send(self, group: SequenceGroup, message: wire.Message) -> None:
        if owner := self._owners.get(group):
            owner.send(message)


def _warm_engine(catalogue: Catalogue, settings: "Settings") -> Engine:
    """Opens the default model, and times its steps."""
    card, plan = catalogue.entries[catalogue.default].card, catalogue.plan
    started_at = time.monotonic()
    backend = catalogue.open(card.name)
    load_s = time.monotonic() - started_at
    costs = Costs(card, calibrate(backend, card, plan.max_batch, time.monotonic))
    deadline_s = settings.deadline_ms / 1000
    limits = Limits(
        plan.max_batch, settings.max_queue, deadline_s, plan.weights_bytes, plan.kv_bytes
    )
    engine = Engine(limits, costs, time.monotonic)
    engine.loaded(card, backend, load_s)
    return engine


def _rate_limit(settings: "Settings") -> RateLimit:
    if not settings.rate_limit_store:
        return RateLimit(settings.rate_limit)
    from gpt2run.runner.rate_limit_store import SharedRateLimit

    return SharedRateLimit(settings.rate_limit, settings.rate_limit_store)
