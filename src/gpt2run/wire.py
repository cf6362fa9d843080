"""The messages between the runner and the other processes: MessagePack, each after its length."""

import functools
import struct
from operator import or_

import msgspec
from msgspec import Struct

from gpt2run.engine.types import Job, ModelCard, Refusal, Update
from gpt2run.text.template import Template

# How gunicorn's master tells its workers where the runner listens.
SOCKET_VARIABLE = "_GPT2RUN_SOCKET"
_LENGTH = struct.Struct("<I")


class Message(Struct, tag=True):
    pass


class Submit(Message):
    """Opens a generation. Closing the connection cancels it."""

    job: Job


class Accepted(Message):
    pass


class Declined(Message):
    refusal: Refusal


class Updates(Message):
    updates: list[Update]


class Describe(Message):
    """A name that is not served is declined, unless there is only one model."""

    model: str
    known_vocabularies: list[str]
    known_templates: list[str]  # They go by their models' names.
    deadline_s: float | None = None  # for a first use, which waits until the model is fetched


class Description(Message):
    card: ModelCard
    vocabulary_key: str
    vocabulary_json: bytes | None  # unless the worker knows it
    template: Template | None  # unless the worker knows it, or there is none


class ListModels(Message):
    known_templates: list[str]  # by their models' names


class ModelNames(Message):
    names: list[str]  # the default first
    templates: dict[str, Template]  # unless the worker knows them


class ReadPageFile(Message):
    """One of the files that a model's [page] names. Templates travel without them."""

    model: str
    name: str


class PageFile(Message):
    data: bytes


class Answered(Message):
    """How a request ended, for the metrics. It gets no reply."""

    route: str
    outcome: str
    seconds: float
    count: int = 1


class Scrape(Message):
    pass


class Exposition(Message):
    text: bytes


class Probe(Message):
    pass


class Status(Message):
    accepting: bool
    running: int
    waiting: int
    facts: dict[str, str | int]


class Configure(Message):
    """From the master, as are `Drain` and, back to it, `Beat` and `Failed`."""

    settings_json: str
    socket_path: str


class FirstVocabulary(Message):
    """The default model's, ahead of the first beat."""

    key: str
    vocabulary_json: bytes


class Beat(Message):
    """The model is warm, and the engine is idle or has stepped since the last beat."""


class Failed(Message):
    reason: str


class Drain(Message):
    pass


_decoder = msgspec.msgpack.Decoder(functools.reduce(or_, Message.__subclasses__()))


def frame(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


class Unframer:
    """Takes a stream's bytes in any pieces, and gives its whole messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        buffer = self._buffer
        buffer += data
        messages: list[Message] = []
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            messages.append(_decoder.decode(buffer[_LENGTH.size : end]))
            del buffer[:end]
        return messages
