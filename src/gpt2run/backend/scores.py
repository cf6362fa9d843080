"""Log-probabilities from logits."""

import numpy as np

from gpt2run.engine.types import Score
from gpt2run.models.shape import Floats

LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def score(logits: Floats, token_id: int, top_count: int) -> Score:
    logprobs = np.fmax(log_softmax(logits), LOWEST_LOGPROB)
    logprob, top = float(logprobs[token_id]), []
    for _ in range(min(top_count, len(logprobs))):
        best = int(logprobs.argmax())
        top.append((best, float(logprobs[best])))
        logprobs[best] = -np.inf
    return Score(logprob, top)


def mean_kl(exact_logits: Floats, other_logits: Floats) -> float:
    """In nats a position."""
    exact = log_softmax(exact_logits)
    return float((np.exp(exact) * (exact - log_softmax(other_logits))).sum(axis=-1).mean())
