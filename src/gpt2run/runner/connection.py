"""The runner's end of one connection from a worker: a question, or a generation."""

import asyncio
from typing import cast

from gpt2run import wire
from gpt2run.engine.sequence import Ticket
from gpt2run.engine.types import Refused
from gpt2run.runner.dispatcher import Service


class Connection(asyncio.Protocol):
    """Writes are buffered, up to the size of the job's output, so a slow reader holds up no one."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._unframer = wire.Unframer()
        self._ticket: Ticket | None = None
        self._describing: asyncio.Task[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        for message in self._unframer.feed(data):
            try:
                self._handle(message)
            except Refused as refused:
                self._send(wire.Declined(refused.refusal))

    def connection_lost(self, _: Exception | None) -> None:
        if self._ticket:
            self._service.release(self._ticket)
        if self._describing:
            self._describing.cancel()

    def _handle(self, message: wire.Message) -> None:
        service = self._service
        match message:
            case wire.Submit():
                self._ticket = service.submit(message, self._send)
                self._send(wire.Accepted())
            case wire.Stop(index) if self._ticket:
                service.engine.cancel(self._ticket, index, "stop")
            case wire.Describe():
                self._describing = asyncio.create_task(self._describe(message))
            case wire.ListModels():
                self._send(wire.ModelNames(list(service.catalogue.sources)))
            case wire.Probe():
                self._send(service.status())
            case wire.Answered():
                service.metrics.answered(message)
            case wire.Scrape():
                self._send(wire.Exposition(service.metrics.exposition()))

    async def _describe(self, message: wire.Describe) -> None:
        try:
            self._send(await self._service.describe(message))
        except Refused as refused:
            self._send(wire.Declined(refused.refusal))

    def _send(self, message: wire.Message) -> None:
        if not self._transport.is_closing():
            self._transport.write(wire.frame(message))
