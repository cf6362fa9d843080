"""A job on the runner, read back as the pieces of its texts."""

import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from typing_extensions import TypedDict

from gpt2run import wire
from gpt2run.client.channel import connect
from gpt2run.client.live_items import LinkedItem, LiveItems
from gpt2run.client.served_models import ServedModel
from gpt2run.engine.types import Job, Refusal, Refused, Score, Shown, Update

TOKEN_BYTES, SCORE_BYTES = 24, 120
ECHOES_HELD = 16  # A reply repeats its openings one at a time, and its size counts this many.

_NOTHING_WRITTEN = {
    "deadline": Refusal("overloaded", "the deadline passed before any text was ready", 1),
    "shutdown": Refusal("shutting_down", "the server is shutting down", 1),
}


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Token(NamedTuple):
    """A new token, as far as the text shows it."""

    id: int
    text: str  # The tokens' texts join to the new text.
    data: bytes  # So do these, which also show a token that is only a part of a character.
    score: Score | None


@dataclass
class Piece:
    """A stretch of one sequence's output."""

    index: int
    opening: str = ""  # This is the echo of the prompt, which only a first piece has.
    updates: list[Update] = field(default_factory=list)
    made: LinkedItem | None = None  # Only a last piece has this, and only for a whole item.

    def extend(self, piece: "Piece") -> None:
        self.opening, self.made = self.opening or piece.opening, piece.made
        self.updates += piece.updates

    @property
    def link(self) -> str | None:
        return self.made.link if self.made else None

    @property
    def new_text(self) -> str:
        return "".join(text for update in self.updates for text in update.shown.texts)

    @property
    def text(self) -> str:
        return self.opening + self.new_text

    @property
    def prompt_scores(self) -> list[Score]:
        return [score for update in self.updates for score in update.prompt_scores]

    @property
    def finish(self) -> str | None:
        return self.updates[-1].finish if self.updates else None

    @property
    def end(self) -> Shown:
        """Once the sequence has finished, this has its `fields` and the `stop` that ended it."""
        return self.updates[-1].shown if self.updates else Shown()

    def tokens(self, model: ServedModel) -> list[Token]:
        found = []
        for update in self.updates:
            texts, intact, scores = update.shown.texts, update.shown.intact, update.shown.scores
            for at, token_id in enumerate(update.token_ids):
                data = model.tokenizer.token_bytes(token_id) if intact[at] else texts[at].encode()
                found.append(Token(token_id, texts[at], data, scores[at] if scores else None))
        return found


def reply_bytes(job: Job) -> int:
    """About the most memory that its reply takes while it is gathered and written."""
    tokens, scores = job.size * job.max_tokens, 0
    if job.top_logprobs is not None:
        prompts = job.samples * sum(map(len, job.prompts)) if job.score_prompt else 0
        scores = (tokens + prompts) * (job.top_logprobs + 1)
    echo = max(map(len, job.text.openings)) if job.text.echo else 0
    return TOKEN_BYTES * tokens + SCORE_BYTES * scores + min(job.size, ECHOES_HELD) * echo


class Generation:
    """Making one passes the gate or raises `Refused`. Closing it frees its slots."""

    def __init__(
        self,
        job: Job,
        model: ServedModel,
        client: socket.socket | None = None,
        items: LiveItems | None = None,
    ) -> None:
        self.job, self._client, self._items = job, client, items
        self.cut_short: str | None = None  # A deadline or a shutdown may end it.
        self.unfinished = job.size
        self._new_tokens = 0
        self._channel = connect(model.address)
        try:
            self._channel.send(wire.Submit(job))
            self._channel.expect(wire.Accepted, None, client)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._channel.close()

    def __iter__(self) -> Iterator[list[Piece]]:
        """The pieces that arrive together, until every sequence has finished.

        It raises `Refused` if time runs out before there is any text, since nothing is no answer.
        """
        job = self.job
        echoed = range(job.size) if job.text.echo else ()
        openings = {index: job.text.openings[index // job.samples] for index in echoed}
        if not job.score_prompt and any(openings.values()):  # Scores must come with their echo.
            yield [Piece(index, openings.pop(index)) for index in echoed]
        has_text = False
        with self._channel:
            while self.unfinished:
                updates = self._channel.expect(wire.Updates, None, self._client).updates
                for update in updates:
                    self._new_tokens += len(update.token_ids)
                    has_text = has_text or any(update.shown.texts)
                    if update.finish in _NOTHING_WRITTEN:
                        self.cut_short = update.finish
                    if update.finish:
                        self.unfinished -= 1
                if self.cut_short and not has_text:
                    raise Refused(_NOTHING_WRITTEN[self.cut_short])
                yield [self._piece(each, openings.pop(each.index, "")) for each in updates]

    def _piece(self, update: Update, opening: str) -> Piece:
        return Piece(
            update.index, opening, [update], self._items.add(update) if self._items else None
        )

    def whole(self) -> list[Piece]:
        """One piece for each sequence."""
        wholes = [Piece(index) for index in range(self.job.size)]
        for pieces in self:
            for piece in pieces:
                wholes[piece.index].extend(piece)
        return wholes

    def usage(self) -> Usage:
        prompt_tokens = sum(map(len, self.job.prompts))
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._new_tokens,
            "total_tokens": prompt_tokens + self._new_tokens,
        }
