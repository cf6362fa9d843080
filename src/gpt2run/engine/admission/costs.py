"""What steps and loads cost, learnt from the engine's own timings."""

import math
from collections.abc import Callable, Iterable
from operator import mul

from gpt2run.engine.types import Backend, Draw, ModelCard, Span

# A step's time is a sum over these: the step itself, which reads the weights; its sequences; its
# tokens beyond one a sequence; the cached positions that each kind attends to; its rows of logits
# beyond one a sequence; the rows whose log-probabilities are worked out; and its guessed tokens.
Work = tuple[float, float, float, float, float, float, float, float]
# Of a step of one token, for 124M on a CPU. They are only where the learning starts.
_STARTING_SHARES = (3e-4, 4e-5, 0.06, 0.1, 0.08)
# While streams run, a chunk of prefill may take as long as this many of their steps.
PREFILL_STEPS, LEAST_CHUNK = 2, 4
# A chunk is no longer than this if several prompts share it, since each waits for all of it, or if
# its prompt is scored, since each token then holds a whole row of logits.
SHORTER_CHUNK = 64
CALIBRATION_BATCH, CALIBRATION_CHUNK = 8, 64
LEARNING_RATE = 0.05
MOST_REDRAWS, REDRAW_MEMORY = 4, 200  # The memory is counted in tokens.
# A single timing counts as at most this far off, since the process may have been paused.
MOST_SURPRISE = 3.0
# Forecasts get a margin. It follows the worst recent error of the costs over a spell of work, and
# what a machine that has become faster would lose by slowing down again.
SPELL_S, ERROR_MEMORY_S = 1.0, 15.0
FIRST_ERROR, MOST_ERROR, SPARE = 1.15, 1.6, 1.1


def work_of(
    spans: Iterable[tuple[float, int]], logit_rows: int = 0, scored_rows: int = 0, guesses: int = 0
) -> Work:
    """From each sequence's position and the number of tokens that it is fed."""
    sequences = extra = context = prompt_context = 0.0
    for position, count in spans:
        sequences += 1
        context += position
        if count > 1:
            extra += count - 1
            prompt_context += (count - 1) * (position + count / 2)
    return 1.0, sequences, extra, context, prompt_context, logit_rows, scored_rows, guesses


def work_done(spans: list[Span]) -> Work:
    rows = [len(span.draws) + len(span.next_ids) for span in spans]
    guesses = [max(0, len(span.draws) - 1) for span in spans]
    return work_of(
        ((span.start, len(span.token_ids) - n) for span, n in zip(spans, guesses, strict=True)),
        sum(count - 1 for count in rows if count) - sum(guesses),
        sum(n for n, span in zip(rows, spans, strict=True) if span.top_logprobs is not None),
        sum(guesses),
    )


class StepCost:
    def __init__(self, seconds_each: Iterable[float]) -> None:
        self.seconds_each = [*seconds_each, 0.0, 0.0, 0.0][: len(work_of([]))]
        self.fastest_s = self.predict(work_of([(0, 1)]))
        self._error = FIRST_ERROR
        self._at_start_of_spell, self._spell_s, self._spell_forecast_s = self.seconds_each, 0.0, 0.0

    @property
    def margin(self) -> float:
        return SPARE * self._error

    def predict(self, work: Work) -> float:
        return float(sum(map(mul, self.seconds_each, work)))

    @property
    def guess_s(self) -> float:
        return self.seconds_each[-1]

    def learn(self, work: Work, seconds: float) -> None:
        """Moves each term by its share of the error, so that none can become negative."""
        predicted = self.predict(work)
        error = min(seconds / predicted, MOST_SURPRISE) - 1
        shares = [
            each * amount / predicted for each, amount in zip(self.seconds_each, work, strict=True)
        ]
        gain = LEARNING_RATE * error / sum(share * share for share in shares)
        self.seconds_each = [
            max(1e-12, each * math.exp(gain * share))
            for each, share in zip(self.seconds_each, shares, strict=True)
        ]
        self.fastest_s = min(self.fastest_s, seconds)
        self._follow_error(work, min(seconds, MOST_SURPRISE * predicted), predicted)

    def _follow_error(self, work: Work, seconds: float, predicted: float) -> None:
        error = max(1, self._error * predicted / self.predict(work))
        self._spell_s += seconds
        self._spell_forecast_s += sum(map(mul, self._at_start_of_spell, work))
        if self._spell_s >= SPELL_S:
            error = max(error, self._spell_s / self._spell_forecast_s)
            self._at_start_of_spell, self._spell_s, self._spell_forecast_s = self.seconds_each, 0, 0
        self._error = min(error, MOST_ERROR) ** math.exp(-seconds / ERROR_MEMORY_S)


def calibrate(
    backend: Backend, model: ModelCard, slots: int, clock: Callable[[], float]
) -> StepCost:
    """Times one token, a batch and a chunk of prompt, once each: a visitor may be waiting."""
    slots = min(slots, CALIBRATION_BATCH)
    chunk = min(CALIBRATION_CHUNK, model.prefill_chunk, model.n_ctx)

    def seconds(sequences: int, tokens: int) -> float:
        started_at = clock()
        backend.step([Span(slot, 0, [0] * tokens, (Draw(),)) for slot in range(sequences)])
        return max(clock() - started_at, 1e-6)

    batch_s, chunk_s, one_s = seconds(slots, 1), seconds(1, chunk), seconds(1, 1)
    for slot in range(slots):
        backend.release(slot)
    least_s = one_s / 100  # a term must be above zero to be learnt
    sequence_s = min(max((batch_s - one_s) / max(1, slots - 1), least_s), one_s - least_s)
    token_s = max((chunk_s - one_s) / max(1, chunk - 1), least_s)
    return StepCost(
        (one_s - sequence_s, sequence_s, token_s, *(one_s * s for s in _STARTING_SHARES))
    )


class Costs:
    """A model that has not run yet is taken to cost what the first does, scaled by its size."""

    def __init__(self, first: ModelCard, cost: StepCost) -> None:
        self._first = first
        self._steps = {first.name: cost}
        self._load_s: dict[str, float] = {}
        self._redraws: dict[str, float] = {}

    def step(self, model: ModelCard) -> StepCost:
        if model.name not in self._steps:
            known = self._steps[self._first.name].seconds_each
            self._steps[model.name] = StepCost(each * self._scale(model) for each in known)
        return self._steps[model.name]

    def prefill_chunk(
        self, model: ModelCard, streams: int, prompts: int = 1, is_scored: bool = False
    ) -> int:
        """Large when no stream waits for its next token, and small when one does."""
        most = model.prefill_chunk
        if prompts > 1 or is_scored:
            most = min(most, SHORTER_CHUNK)
        if not streams:
            return most
        step_s, sequence_s, token_s, _, context_s, *_ = self.step(model).seconds_each
        token_s += context_s * min(model.n_ctx, 1024) / 2
        tokens = PREFILL_STEPS * (step_s + streams * sequence_s) / max(token_s, 1e-12)
        # The kernels take rows in fours.
        return min(most, max(LEAST_CHUNK, int(tokens) // 4 * 4))

    def load_s(self, model: ModelCard) -> float:
        guess = self._load_s.get(self._first.name, 0.0) * self._scale(model)
        return self._load_s.get(model.name, guess)

    def learn_load(self, model: ModelCard, seconds: float) -> None:
        if self._load_s:
            seconds = min(seconds, MOST_SURPRISE * self.load_s(model))
        self._load_s[model.name] = (seconds + self._load_s.get(model.name, seconds)) / 2

    def redraws(self, model: ModelCard) -> float:
        """The tokens that its template's rules take back, for each one that a job asks for."""
        return self._redraws.get(model.name, 0.0)

    def learn_redraws(self, model: ModelCard, discarded: int, asked: int) -> None:
        """A sequence counts by its length, and for a bounded share."""
        share, before = min(discarded / asked, MOST_REDRAWS), self.redraws(model)
        self._redraws[model.name] = before + (share - before) * asked / (asked + REDRAW_MEMORY)

    def _scale(self, model: ModelCard) -> float:
        return max(1, model.size_bytes) / max(1, self._first.size_bytes)
