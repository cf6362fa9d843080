"""A step's spans as the arrays that a session is fed, and its results as outcomes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt2run.backend.reference import log_softmax
from gpt2run.engine.types import Outcome, Score, Span
from gpt2run.models.shape import Floats

LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_NO_ADJUSTMENTS = np.zeros((0, 4))


class Batch(NamedTuple):
    tokens: NDArray[np.int32]  # [rows]
    spans: NDArray[np.int32]  # [spans, (slot, start, count)]
    logit_rows: NDArray[np.int32]  # the rows that need logits
    draws: NDArray[np.float64]  # [draws, (pick, temperature, top_k, top_p, min_p, uniform)]
    adjustments: NDArray[np.float64]  # [adjustments, (draw, token, repetition penalty, addend)]


def pack(spans: Sequence[Span]) -> Batch:
    tokens: list[int] = []
    logit_rows: list[int] = []
    draws: list[tuple[float, ...]] = []
    adjustments = []
    for span in spans:
        if span.next_ids:
            logit_rows += range(len(tokens), len(tokens) + len(span.next_ids))
        tokens += span.token_ids
        if span.draw:
            if span.adjustments:
                table = np.array(span.adjustments).reshape(-1, 3)
                adjustments.append(np.column_stack([np.full(len(table), len(draws)), table]))
            draws.append((len(logit_rows), *span.draw))
            logit_rows.append(len(tokens) - 1)
    return Batch(
        np.array(tokens, np.int32),
        np.array([(span.slot, span.start, len(span.token_ids)) for span in spans], np.int32),
        np.array(logit_rows, np.int32),
        np.array(draws, np.float64).reshape(-1, 6),
        np.concatenate(adjustments) if adjustments else _NO_ADJUSTMENTS,
    )


def unpack(spans: Sequence[Span], drawn: list[int], logits: Floats | None) -> list[Outcome]:
    """`logits` has a row for each pick. It is needed only if a span asks for scores."""
    outcomes, tokens, row = [], iter(drawn), 0
    for span in spans:
        token_id = next(tokens) if span.draw else None
        scored = span.next_ids if token_id is None else [*span.next_ids, token_id]
        if span.top_logprobs is None or logits is None:
            outcomes.append(Outcome(token_id))
        else:
            scores = [_score(logits[row + i], id, span.top_logprobs) for i, id in enumerate(scored)]
            outcomes.append(Outcome(token_id, scores))
        row += len(scored)
    return outcomes


def _score(logits: Floats, token_id: int, top_count: int) -> Score:
    logprobs = np.fmax(log_softmax(logits), LOWEST_LOGPROB)
    logprob, top = float(logprobs[token_id]), []
    for _ in range(min(top_count, len(logprobs))):
        best = int(logprobs.argmax())
        top.append((best, float(logprobs[best])))
        logprobs[best] = -np.inf
    return Score(logprob, top)
