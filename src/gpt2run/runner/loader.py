"""Fetches and opens further models on threads of its own, while their requests wait."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from gpt2run import wire
from gpt2run.engine.loop import Engine
from gpt2run.engine.residency import Load
from gpt2run.engine.sequence import SequenceGroup
from gpt2run.engine.types import Backend, Job, ModelCard, Refusal, Refused
from gpt2run.models.sources.resolve import in_bucket
from gpt2run.runner.catalogue import DOWNLOADS_AT_ONCE, FAILURE_KEPT_S, Catalogue
from gpt2run.runner.metrics import Metrics
from gpt2run.text.template import Template

# How often a request that waits for a model's first use looks at its deadline, and for a drain.
WAKE_EVERY_S = 0.05

Decline = Callable[[SequenceGroup, Refusal], object]


class Loader:
    def __init__(
        self, catalogue: Catalogue, engine: Engine, metrics: Metrics, most_waiting: int
    ) -> None:
        self._catalogue, self._engine, self._metrics = catalogue, engine, metrics
        self._opener, self._converter = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._downloader = ThreadPoolExecutor(DOWNLOADS_AT_ONCE)
        self._fetches: dict[str, asyncio.Future[None]] = {}
        self._waiting, self._most_waiting = 0, most_waiting

    def list_models(self, known_templates: list[str]) -> wire.ModelNames:
        names = list(self._catalogue.sources)
        found = {name: self._catalogue.template(name) for name in {*names} - {*known_templates}}
        return wire.ModelNames(
            names, {n: _without_files(each) for n, each in found.items() if each}
        )

    def page_file(self, message: wire.ReadPageFile) -> wire.PageFile:
        template = self._catalogue.template(message.model) or Template()
        return wire.PageFile(template.page_files.get(message.name, b""))

    async def describe(self, message: wire.Describe) -> wire.Description:
        catalogue, name = self._catalogue, self._catalogue.served_name(message.model)
        give_up_at = time.monotonic() + (message.deadline_s or math.inf)
        while True:
            if entry := catalogue.entries.get(name):
                key = entry.vocabulary_key
                template = None if name in message.known_templates else entry.rules.template
                template = template and _without_files(template)
                if key in message.known_vocabularies:
                    return wire.Description(entry.card, key, None, template)
                if vocabulary := catalogue.vocabularies.get(key):
                    return wire.Description(entry.card, key, vocabulary, template)
            await self._await_fetch(name, give_up_at)

    async def model_for(self, job: Job) -> ModelCard:
        """Returns once the model, which has been described, can be opened without the network."""
        catalogue = self._catalogue
        card = catalogue.entries[catalogue.served_name(job.model)].card
        if catalogue.must_download(card.name) and self._engine.scheduler.residency.loading != card:
            await self._await_fetch(card.name, time.monotonic() + (job.deadline_s or math.inf))
        catalogue.require_no_failure(card.name)
        return card

    def open_later(self, load: Load, evicted: dict[str, Backend], decline: Decline) -> None:
        """If it fails, `decline` is called on another thread for each request that waited."""
        self._opener.submit(self._open, load, evicted, decline)

    async def _await_fetch(self, name: str, give_up_at: float) -> None:
        """One fetch serves all the requests that want it, and goes on if they leave."""
        self._catalogue.require_no_failure(name)
        if name not in self._fetches:
            loop = asyncio.get_running_loop()
            remote = in_bucket(self._catalogue.sources[name])
            threads = self._downloader if remote else self._converter
            self._fetches[name] = loop.run_in_executor(threads, self._fetch, name)
            self._fetches[name].add_done_callback(lambda _: self._fetches.pop(name))
        fetch = self._fetches[name]
        not_yet = Refusal("overloaded", f"the model {name} is still being fetched", FAILURE_KEPT_S)
        if self._waiting >= self._most_waiting:
            raise Refused(not_yet)
        self._waiting += 1
        try:
            while not (await asyncio.wait([fetch], timeout=WAKE_EVERY_S))[0]:
                self._engine.gate.require_open()
                if time.monotonic() > give_up_at:
                    raise Refused(not_yet)
        finally:
            self._waiting -= 1

    def _fetch(self, name: str) -> None:
        try:
            self._catalogue.fetch(name)
        except Exception as error:
            self._catalogue.fail(name, error)
        self._engine.scheduler.residency.budget_bytes = self._catalogue.plan.weights_bytes

    def _open(self, load: Load, evicted: dict[str, Backend], decline: Decline) -> None:
        name, started_at = load.model.name, time.monotonic()
        try:
            self._catalogue.close(evicted)
            self._metrics.evicted(load.evict)
            backend = self._catalogue.open(name)
        except Exception as error:
            refusal = self._catalogue.fail(name, error)
            for group in self._engine.load_failed(load.model):
                decline(group, refusal)
        else:
            self._metrics.loaded(name)
            self._engine.loaded(load.model, backend, time.monotonic() - started_at)


def _without_files(template: Template) -> Template:
    return replace(template, page_files={}) if template.page_files else template
