"""The nouns that the workers, the engine and the backends share."""

import bisect
from array import array
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

FinishReason = Literal["length", "stop", "deadline", "shutdown", "cancelled", "content_filter"]

KV_BLOCK = 64  # the tokens in which the KV cache is stored and budgeted
# With a prefix cache, a model has this many slots for each sequence of the batch. They are only
# address space: what they hold counts against the one budget.
CACHE_SLOTS = 2


def kv_blocks(tokens: int) -> int:
    return -(-tokens // KV_BLOCK)


def mask_bytes(n_vocab: int) -> int:
    return -(-n_vocab // 32) * 4


def shift_size(n_ctx: int, pinned: int) -> int:
    """The tokens that leave a context that has run over, which keeps the later half of its room."""
    return n_ctx + 1 - pinned - (n_ctx - pinned) // 2


def common_length(ours: list[int], theirs: list[int], most: int) -> int:
    """Of the prefix that they share. Slices are compared in C, so bisecting beats a loop."""
    return bisect.bisect(range(1, most + 1), False, key=lambda n: ours[:n] != theirs[:n])


class Sampling(Struct, frozen=True):
    """Penalties apply first, then temperature (0 is greedy), top-k, top-p and min-p."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    seed: int = 0
    spared: list[int] = []  # the tokens of a template's own text, which no penalty touches


class Constraints(Struct, frozen=True):
    """Rules on a job's text. The runner turns them into a `Guide` for each sequence."""

    openings: list[str] = []  # for each prompt, the end of what its reply starts with
    stops: list[str] = []
    markers: list[str] = []  # those of the stops that are the model's or the template's
    cuts: list[str] = []
    regex: str = ""
    json_schema: str = ""
    banned: list[str] = []
    no_repeat_ngram_size: int = 0
    max_copied_words: int = 0
    novel: list[str] = []
    sentence_from: int = 0  # with that many new tokens, the text ends with its sentence


class Job(Struct, frozen=True):
    """One request. Sequence `prompt number * samples + sample number` continues that prompt."""

    prompts: list[list[int]]
    max_tokens: int
    sampling: Sampling = Sampling()
    samples: int = 1
    stop_at_end_token: bool = False
    min_tokens: int = 0
    top_logprobs: int | None = None  # None asks for no scores
    score_prompt: bool = False
    incremental: bool = False  # report tokens as they come, and not only at the end
    constraints: Constraints | None = None
    pinned: int | None = None  # with context shift, the first tokens, which always stay
    model: str = ""  # empty for the default
    deadline_s: float | None = None  # from its arrival; None takes the server's default
    elapsed_s: float = 0  # since its arrival
    shared_tokens: int = 0  # the start of each prompt that is a template's own, and no one's secret
    client: str = ""  # its key or address, by which the server is shared and limited

    @property
    def size(self) -> int:
        return len(self.prompts) * self.samples

    @property
    def most_tokens(self) -> int:
        """The most that its `usage` can come to."""
        return sum(map(len, self.prompts)) + self.size * self.max_tokens


class Score(Struct, frozen=True, array_like=True):
    """A token's log-probability before any penalty or filter, and the likeliest tokens'."""

    logprob: float
    top: list[tuple[int, float]]


class Update(Struct, frozen=True, array_like=True):
    """What is new in one sequence."""

    index: int
    token_ids: list[int]
    scores: list[Score]
    prompt_scores: list[Score]  # from the prompt's second token; all in the first update
    finish: FinishReason | None


class Refusal(Struct, frozen=True):
    code: Literal[
        "invalid_request",
        "deadline_impossible",
        "model_not_found",
        "overloaded",
        "rate_limited",
        "model_unavailable",
        "shutting_down",
    ]
    message: str
    retry_after_s: float | None = None
    any_request: bool = False  # the client's smallest request would have been refused too
    param: str | None = None  # the request's field that is at fault


class Refused(Exception):
    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.message)
        self.refusal = refusal


class Draw(NamedTuple):
    """How to pick one token. `uniform` is a point on the distribution, in order of token id."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.5
    adjustments: "array[float] | None" = None  # flat (token, repetition penalty, addend)
    mask: bytes | None = None  # a bit for each token that it may pick


class Span(NamedTuple):
    """One sequence's part in a step: tokens that continue the KV cache in `slot` from `start`."""

    slot: int
    start: int
    token_ids: list[int]
    draws: tuple[Draw, ...] = ()  # for its last rows; each picks the token that follows its row
    top_logprobs: int | None = None
    next_ids: tuple[int, ...] = ()  # known tokens to score, which follow the first rows


class Outcome(NamedTuple):
    token_ids: list[int]  # one for each draw
    scores: list[Score]  # of the span's `next_ids`, then of the drawn tokens


class ModelCard(Struct, frozen=True):
    """What the engine needs to know of a model, loaded or not."""

    name: str
    n_vocab: int
    n_ctx: int
    end_id: int
    prefill_chunk: int  # the most prompt tokens that one step takes
    size_bytes: int = 0  # against the weights cache
    kv_block_bytes: int = 0  # against the KV cache's budget; 0 if `size_bytes` counts it all
    prefix_cache: bool = False
    speculation: bool = False
    more_end_ids: tuple[int, ...] = ()

    @property
    def end_ids(self) -> tuple[int, ...]:
        return (self.end_id, *self.more_end_ids)


class Verdict(NamedTuple):
    keep: int  # of the new tokens; any others are taken back
    finish: FinishReason | None = None


class Guide(Protocol):
    """Follows one sequence's new tokens, and may restrict them or take some back."""

    steers: bool  # it may do either, so nothing is guessed ahead
    certain: int  # the new tokens that it will never take back

    def mask(self) -> bytes | None: ...

    def accept(self, token_id: int, ending: FinishReason | None) -> Verdict:
        """`ending` is why the sequence would end with this token, if it would."""


class Backend(Protocol):
    """One loaded model, with its session and its KV cache."""

    def step(self, spans: list[Span]) -> list[Outcome]: ...

    def release(self, slot: int, keep_tokens: int = 0) -> None:
        """The slot's KV cache beyond that many tokens is not needed, and may be given back."""

    def copy(self, source: int, slot: int, tokens: int) -> None:
        """Gives `slot` the KV cache of that many first tokens of `source`."""

    def close(self) -> None: ...
