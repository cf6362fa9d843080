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
from weakref import WeakValueDictionary

from msgspec import structs

from gpt2run import wire
from gpt2run.engine.admission.costs import Costs, calibrate
from gpt2run.engine.loop import Engine, Limits, Timing
from gpt2run.engine.residency import Load
from gpt2run.engine.sequence import SequenceGroup
from gpt2run.engine.types import Backend, Guide, Job, Refusal, Refused, Update
from gpt2run.errors import UserError
from gpt2run.models.sources.resolve import in_bucket
from gpt2run.runner.catalogue import DOWNLOADS_AT_ONCE, FAILURE_KEPT_S, Catalogue
from gpt2run.runner.metrics import Metrics
from gpt2run.runner.rate_limit import RateLimit

if TYPE_CHECKING:
    from gpt2run.runner.rate_limit_store import Reservation
    from gpt2run.settings import Settings

log = logging.getLogger(__name__)

# How often a request that waits for a model's first use looks at its deadline, and for a drain.
WAKE_EVERY_S = 0.05
ROUNDS_COUNTED_TOGETHER = 16

Send = Callable[[wire.Message], None]


class Dispatcher:
    def __init__(self, catalogue: Catalogue, settings: "Settings") -> None:
        """Opens the default model, which has been fetched, and times its steps."""
        self.catalogue, self.facts, plan = catalogue, catalogue.facts, catalogue.plan
        card, started_at = catalogue.entries[catalogue.default].card, time.monotonic()
        backend = catalogue.open(card.name)
        load_s = time.monotonic() - started_at
        costs = Costs(card, calibrate(backend, card, plan.max_batch, time.monotonic))
        deadline_s = settings.deadline_ms / 1000
        limits = Limits(
            plan.max_batch, settings.max_queue, deadline_s, plan.weights_bytes, plan.kv_bytes
        )
        self.engine = Engine(limits, costs, time.monotonic)
        self.engine.loaded(card, backend, load_s)
        self.metrics = Metrics(self.engine, self.facts, catalogue.memory_limit)
        self.metrics.loaded(card.name)
        self._rate_limit = RateLimit(settings.rate_limit)
        self._store = None
        if settings.rate_limit_store:
            from gpt2run.runner.rate_limit_store import RateLimitStore

            store = self._store = RateLimitStore(settings.rate_limit_store, self._rate_limit.rates)
            self.metrics.store_is_up = lambda: store.up
        self._owners: dict[SequenceGroup, tuple[Send, Reservation]] = {}
        self._loader, self._compiler = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._converter = ThreadPoolExecutor(1)
        self._downloader = ThreadPoolExecutor(DOWNLOADS_AT_ONCE)
        self._compiling: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._fetches: dict[str, asyncio.Future[None]] = {}
        self._awaiting, self._most_awaiting = 0, limits.max_batch + limits.max_queue
        log.info(
            "Loaded %(source)s: %(precision)s on the %(device)s (%(kernels)s), "
            "%(threads)d threads, batches of up to %(max_batch)d",
            self.facts,
        )

    def step_for_ever(self, loop: asyncio.AbstractEventLoop) -> None:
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
                self._loader.submit(self._load, progress.load, progress.evicted, loop)

    def knock(self, client: str) -> None:
        """Raises `Refused` if every request of this client would be."""
        self._rate_limit.require(client)
        self.engine.gate.require_a_place(client)

    async def submit(self, job: Job, send: Send) -> SequenceGroup:
        card = self.catalogue.entries[self.catalogue.served_name(job.model)].card
        started_at, loading = time.monotonic(), self.engine.scheduler.residency.loading
        if self.catalogue.must_download(card.name) and loading != card:
            await self._await_fetch(card.name, started_at + (job.deadline_s or math.inf))
        self.catalogue.require_no_failure(card.name)
        self._rate_limit.reserve(job)
        reservation: Reservation = []
        try:
            guides = await self.guides(job) if job.constraints else None
            if self._store:
                reservation = await self._store.reserve(job)
            job = structs.replace(job, elapsed_s=job.elapsed_s + time.monotonic() - started_at)
            group = self.engine.submit(job, card, guides)
        except BaseException:
            self._settle(job, reservation, 0)
            raise
        self._owners[group] = send, reservation
        return group

    async def guides(self, job: Job) -> Callable[[int], Guide]:
        """Made off the event loop, since a pattern can take a second to compile."""
        from gpt2run.constraints.rules import guides_for

        self.engine.gate.require_a_place(job.client)
        found = await self.describe(wire.Describe(job.model, [], job.deadline_s))
        corpus = self.catalogue.entries[found.card.name].corpus_file
        # A client's costly patterns wait for each other, and not in front of everyone else's.
        turn = self._compiling.setdefault(job.client, asyncio.Lock())
        try:
            async with turn:
                arguments = job, found.card, found.vocabulary_json or b"", corpus
                return await asyncio.wrap_future(self._compiler.submit(guides_for, *arguments))
        except UserError as error:
            raise Refused(Refusal("invalid_request", str(error))) from None

    def release(self, group: SequenceGroup) -> None:
        """Its connection has closed, whether or not it had finished."""
        self.engine.cancel(group)
        self._settle(group.job, self._owners.pop(group)[1], group.tokens_used)
        self.metrics.finished(group)

    def _settle(self, job: Job, reservation: "Reservation", used: int) -> None:
        self._rate_limit.settle(job, used)
        if self._store:
            self._store.settle(reservation, job.most_tokens - used)

    async def describe(self, message: wire.Describe) -> wire.Description:
        catalogue, name = self.catalogue, self.catalogue.served_name(message.model)
        give_up_at = time.monotonic() + (message.deadline_s or math.inf)
        while True:
            if entry := catalogue.entries.get(name):
                key = entry.vocabulary_key
                if key in message.known_vocabularies:
                    return wire.Description(entry.card, key, None, entry.template_files)
                if vocabulary := catalogue.vocabularies.get(key):
                    return wire.Description(entry.card, key, vocabulary, entry.template_files)
            self.catalogue.require_no_failure(name)
            await self._await_fetch(name, give_up_at)

    def status(self) -> wire.Status:
        running, waiting = self.engine.occupancy()
        return wire.Status(not self.engine.gate.closed, running, waiting, self.facts)

    async def _await_fetch(self, name: str, give_up_at: float) -> None:
        """One fetch serves all the requests that want it, and goes on if they leave."""
        if name not in self._fetches:
            loop = asyncio.get_running_loop()
            remote = in_bucket(self.catalogue.sources[name])
            threads = self._downloader if remote else self._converter
            self._fetches[name] = loop.run_in_executor(threads, self._fetch, name)
            self._fetches[name].add_done_callback(lambda _: self._fetches.pop(name))
        fetch = self._fetches[name]
        not_yet = Refusal("overloaded", f"the model {name} is still being fetched", FAILURE_KEPT_S)
        if self._awaiting >= self._most_awaiting:
            raise Refused(not_yet)
        self._awaiting += 1
        try:
            while not (await asyncio.wait([fetch], timeout=WAKE_EVERY_S))[0]:
                self.engine.gate.require_open()
                if time.monotonic() > give_up_at:
                    raise Refused(not_yet)
        finally:
            self._awaiting -= 1

    def _fetch(self, name: str) -> None:
        try:
            self.catalogue.fetch(name)
        except Exception as error:
            self.catalogue.fail(name, error)
        self.engine.scheduler.residency.budget_bytes = self.catalogue.plan.weights_bytes

    def _load(
        self, load: Load, evicted: dict[str, Backend], loop: asyncio.AbstractEventLoop
    ) -> None:
        name, started_at = load.model.name, time.monotonic()
        try:
            self.catalogue.close(evicted)
            self.metrics.evicted(load.evict)
            backend = self.catalogue.open(name)
        except Exception as error:
            declined = wire.Declined(self.catalogue.fail(name, error))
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
        if group in self._owners:
            self._owners[group][0](message)
