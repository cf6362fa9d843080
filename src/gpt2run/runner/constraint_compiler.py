"""Turns constraints into guides off the event loop, since a pattern can take a second."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

from gpt2run import wire
from gpt2run.engine.types import Guide, Job
from gpt2run.runner.catalogue import Catalogue
from gpt2run.runner.loader import Loader


class ConstraintCompiler:
    def __init__(self, catalogue: Catalogue, loader: Loader) -> None:
        self._catalogue, self._loader = catalogue, loader
        self._thread = ThreadPoolExecutor(1)
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def guides(self, job: Job) -> Callable[[int], Guide]:
        """Raises `Refused` if the job's constraints cannot be met."""
        from gpt2run.constraints.rules import guides_for

        found = await self._loader.describe(wire.Describe(job.model, [], job.deadline_s))
        corpus = self._catalogue.entries[found.card.name].corpus_file
        # A client's costly patterns wait for each other, and not in front of everyone else's.
        async with self._turns.setdefault(job.client, asyncio.Lock()):
            arguments = job, found.card, found.vocabulary_json or b"", corpus
            return await asyncio.wrap_future(self._thread.submit(guides_for, *arguments))
