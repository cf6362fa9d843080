"""The runner's end of one connection from a worker: a question, or a generation."""

import asyncio
from typing import cast

from gpt2run import wire
from gpt2run.engine.sequence import SequenceGroup
from gpt2run.engine.types import Refused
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
            case wire.Submit():
                self._task = asyncio.create_task(self._submit(message))
            case wire.Knock(client):
                dispatcher.knock(client)
                self._send(wire.Accepted())
            case wire.Stop(index, tokens) if self._group:
                self._group.sequences[index].wanted = tokens
                dispatcher.engine.cancel(self._group, index, "stop")
            case wire.Describe():
                self._task = asyncio.create_task(self._describe(message))
            case wire.ListModels():
                self._send(wire.ModelNames(list(dispatcher.catalogue.sources)))
            case wire.Probe():
                self._send(dispatcher.status())
            case wire.Answered():
                dispatcher.metrics.answered(message)
            case wire.Scrape():
                self._send(wire.Exposition(dispatcher.metrics.exposition()))

    async def _submit(self, message: wire.Submit) -> None:
        try:
            self._group = await self._dispatcher.submit(message.job, self._send)
            self._send(wire.Accepted())
        except Refused as refused:
            self._send(wire.Declined(refused.refusal))

    async def _describe(self, message: wire.Describe) -> None:
        try:
            self._send(await self._dispatcher.describe(message))
        except Refused as refused:
            self._send(wire.Declined(refused.refusal))

    def _send(self, message: wire.Message) -> None:
        if not self._transport.is_closing():
            self._transport.write(wire.frame(message))
