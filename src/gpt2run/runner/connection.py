"""The runner's end of one connection from a worker: a question, or a generation."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import cast

from gpt2run import wire
from gpt2run.engine.sequence import SequenceGroup
from gpt2run.engine.types import Job, Refused
from gpt2run.runner.dispatcher import Dispatcher


class Connection(asyncio.Protocol):
    """Writes are buffered, up to the size of the job's output, so a slow reader holds up no one."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._unframer = wire.Unframer()
        self._group: SequenceGroup | None = None
        self._task: asyncio.Task[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        for message in self._unframer.feed(data):
            try:
                self._handle(message)
            except Refused as refused:
                self._send(wire.Declined(refused.refusal))

    def connection_lost(self, _: Exception | None) -> None:
        if self._group:
            self._dispatcher.release(self._group)
        if self._task:
            self._task.cancel()

    def _handle(self, message: wire.Message) -> None:
        dispatcher = self._dispatcher
        match message:
            case wire.Submit(job):
                self._answer_later(lambda: self._submit(job))
            case wire.Describe():
                self._answer_later(partial(dispatcher.loader.describe, message))
            case wire.ListModels(known_templates):
                self._send(dispatcher.loader.list_models(known_templates))
            case wire.ReadPageFile():
                self._send(dispatcher.loader.page_file(message))
            case wire.Probe():
                self._send(dispatcher.status())
            case wire.Answered():
                dispatcher.metrics.answered(message)
            case wire.Scrape():
                self._send(wire.Exposition(dispatcher.metrics.exposition()))

    def _answer_later(self, answer: Callable[[], Awaitable[wire.Message]]) -> None:
        async def send() -> None:
            try:
                self._send(await answer())
            except Refused as refused:
                self._send(wire.Declined(refused.refusal))
            except Exception:
                self._transport.close()  # or the worker would wait for an answer
                raise

        self._task = asyncio.create_task(send())

    async def _submit(self, job: Job) -> wire.Accepted:
        self._group = await self._dispatcher.submit(job, self._send)
        return wire.Accepted()

    def _send(self, message: wire.Message) -> None:
        if not self._transport.is_closing():
            self._transport.write(wire.frame(message))
