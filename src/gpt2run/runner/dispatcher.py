"""What the runner does: it steps on one thread, loads on another, and answers on its event loop."""

import asyncio
import logging
import math
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from gpt2run import wire
from gpt2run.console.wording import excerpt
from gpt2run.engine.admission.costs import Costs, calibrate
from gpt2run.engine.loop import Engine, Limits
from gpt2run.engine.residency import Load
from gpt2run.engine.sequence import SequenceGroup
from gpt2run.engine.types import Backend, Refusal, Refused, Update
from gpt2run.errors import UserError
from gpt2run.runner.metrics import Metrics
from gpt2run.runner.rate_limit import RateLimit
from gpt2run.settings import Settings

if TYPE_CHECKING:
    from gpt2run.runner.catalogue import Catalogue

log = logging.getLogger(__name__)

# A model that failed is not fetched again for this long, however often it is asked for.
FAILURE_KEPT_S = 10
# How often a request that waits for a model's first use looks at its deadline, and for a drain.
WAKE_EVERY_S = 0.05

Send = Callable[[wire.Message], None]


class Dispatcher:
    def __init__(self, catalogue: "Catalogue", settings: Settings) -> None:
        self.catalogue = catalogue
        card, backend = catalogue.entries[catalogue.default].card, catalogue.take_first()
        costs = Costs(card, calibrate(backend, card, catalogue.max_batch, time.monotonic))
        limits = Limits(
            catalogue.max_batch,
            settings.max_queue,
            settings.deadline_ms / 1000,
            catalogue.budget_bytes,
        )
        self.engine = Engine(limits, costs, time.monotonic)
        self.engine.loaded(card, backend, catalogue.first_load_s)
        self.metrics = Metrics(self.engine, catalogue.facts)
        self.metrics.loaded(card.name)
        self._rate_limit = RateLimit(settings.rate_limit)
        self._owners: dict[SequenceGroup, Send] = {}
        self._loader, self._inspector = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._inspections: dict[str, asyncio.Future[None]] = {}
        self._awaiting, self._most_awaiting = 0, limits.max_batch + limits.max_queue
        self._failures: dict[str, tuple[Refusal, float]] = {}  # with the time to try again

    def step_for_ever(self, loop: asyncio.AbstractEventLoop) -> None:
        if sys.platform == "linux":  # where this affects one thread; pool.cc does the same
            os.nice(10)  # refusals and probes go first
        while True:
            self.engine.wait_for_work()
            progress = self.engine.run_round()
            self.metrics.stepped(progress.timings)
            if progress.reports:
                loop.call_soon_threadsafe(self._deliver, progress.reports)
            if progress.load:
                self._loader.submit(self._load, progress.load, progress.evicted, loop)

    def submit(self, message: wire.Submit, send: Send) -> SequenceGroup:
        job = message.job
        card = self.catalogue.entries[self._served_name(job.model)].card
        self._require_no_failure(card.name)
        self._rate_limit.check(message.payer, job)
        group = self.engine.submit(job, card)
        self._rate_limit.reserve(message.payer, group)
        self._owners[group] = send
        return group

    def release(self, group: SequenceGroup) -> None:
        """Its connection has closed, whether or not it had finished."""
        self.engine.cancel(group)
        self._rate_limit.settle(group)
        self.metrics.finished(group)
        del self._owners[group]

    async def describe(self, message: wire.Describe) -> wire.Description:
        catalogue, name = self.catalogue, self._served_name(message.model)
        give_up_at = time.monotonic() + (message.deadline_s or math.inf)
        while True:
            if entry := catalogue.entries.get(name):
                key = entry.vocabulary_key
                if key in message.known_vocabularies:
                    return wire.Description(entry.card, key, None)
                if vocabulary := catalogue.vocabularies.get(key):
                    return wire.Description(entry.card, key, vocabulary)
            self._require_no_failure(name)
            await self._await_inspection(name, give_up_at)

    def status(self) -> wire.Status:
        running, waiting = self.engine.occupancy()
        return wire.Status(not self.engine.gate.closed, running, waiting, self.catalogue.facts)

    def _served_name(self, name: str) -> str:
        names = self.catalogue.sources
        if not name or len(names) == 1:
            return self.catalogue.default
        if name not in names:
            message = f"there is no model {excerpt(name)}; /v1/models lists them"
            raise Refused(Refusal("model_not_found", message))
        return name

    async def _await_inspection(self, name: str, give_up_at: float) -> None:
        """One inspection serves all the requests that want it, and goes on if they leave."""
        if name not in self._inspections:
            loop = asyncio.get_running_loop()
            self._inspections[name] = loop.run_in_executor(self._inspector, self._inspect, name)
            self._inspections[name].add_done_callback(lambda _: self._inspections.pop(name))
        inspection = self._inspections[name]
        not_yet = Refusal("overloaded", f"the model {name} is still being fetched", FAILURE_KEPT_S)
        if self._awaiting >= self._most_awaiting:
            raise Refused(not_yet)
        self._awaiting += 1
        try:
            while not (await asyncio.wait([inspection], timeout=WAKE_EVERY_S))[0]:
                self.engine.gate.require_open()
                if time.monotonic() > give_up_at:
                    raise Refused(not_yet)
        finally:
            self._awaiting -= 1

    def _inspect(self, name: str) -> None:
        try:
            self.catalogue.inspect(name)
        except Exception as error:
            self._fail(name, error)

    def _fail(self, name: str, error: Exception) -> Refusal:
        message = f"the model {name} cannot be loaded: {error}".encode(errors="replace").decode()
        log.error("%s", message, exc_info=None if isinstance(error, UserError) else error)
        refusal = Refusal("model_unavailable", message)
        self._failures[name] = refusal, time.monotonic() + FAILURE_KEPT_S
        return refusal

    def _require_no_failure(self, name: str) -> None:
        if name in self._failures and time.monotonic() < self._failures[name][1]:
            raise Refused(self._failures[name][0])

    def _load(self, load: Load, evicted: list[Backend], loop: asyncio.AbstractEventLoop) -> None:
        from gpt2run.runner.catalogue import return_freed_memory

        name, started_at = load.model.name, time.monotonic()
        try:
            while evicted:
                evicted.pop().close()
            self.metrics.evicted(load.evict)
            return_freed_memory()
            backend = self.catalogue.open(name)
        except Exception as error:
            declined = wire.Declined(self._fail(name, error))
            for group in self.engine.load_failed(load.model):
                loop.call_soon_threadsafe(self._send, group, declined)
        else:
            self.metrics.loaded(name)
            self.engine.loaded(load.model, backend, time.monotonic() - started_at)

    def _deliver(self, reports: list[tuple[SequenceGroup, Update]]) -> None:
        by_group: defaultdict[SequenceGroup, list[Update]] = defaultdict(list)
        for group, update in reports:
            by_group[group].append(update)
        for group, updates in by_group.items():
            self._send(group, wire.Updates(updates))

    def _send(self, group: SequenceGroup, message: wire.Message) -> None:
        if send := self._owners.get(group):
            send(message)
