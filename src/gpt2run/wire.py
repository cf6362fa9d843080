"""The messages between the runner and the other processes: MessagePack, each after its length."""

import functools
import struct
from operator import or_

import msgspec
from msgspec import Struct

from gpt2run.engine.types import Job, ModelCard, Refusal, Update

# How gunicorn's master tells its workers where the runner listens.
SOCKET_VARIABLE = "_GPT2RUN_SOCKET"
_LENGTH = struct.Struct("<I")


class Message(Struct, tag=True):
    pass


class Submit(Message):
    """Opens a generation. Closing the connection cancels it."""

    job: Job


class Vet(Message):
    """Declined if this job's constraints cannot be met. It is not run."""

    job: Job


class Knock(Message):
    """Declined if every request of this client would be."""

    client: str


class Accepted(Message):
    pass


class Declined(Message):
    refusal: Refusal


class Updates(Message):
    updates: list[Update]


class Stop(Message):
    """The worker found a stop string in this sequence, after that many new tokens."""

    index: int
    tokens: int


class Describe(Message):
    """A name that is not served is declined, unless there is only one model."""

    model: str
    known_vocabularies: list[str]
    deadline_s: float | None = None  # for a first use, which waits until the model is fetched


class Description(Message):
    card: ModelCard
    vocabulary_key: str
    vocabulary_json: bytes | None  # unless the worker knows it
    template_files: dict[str, bytes]  # from its bundle


class ListModels(Message):
    known_templates: list[str]  # by their models' names


class ModelNames(Message):
    names: list[str]  # the default first
    template_files: dict[str, dict[str, bytes]]  # of fetched models, unless the worker knows them


class Answered(Message):
    """How a request ended, for the metrics. It gets no reply."""

    route: str
    outcome: str
    seconds: float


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
