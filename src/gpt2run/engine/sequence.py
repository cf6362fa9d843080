"""A job inside the engine, and the state of each of its sequences."""

import math
from collections.abc import Callable
from functools import cached_property

from gpt2run.engine.sampling import LogitAdjustments, RandomStream
from gpt2run.engine.speculation import Guesser
from gpt2run.engine.types import (
    FinishReason,
    Guide,
    Job,
    ModelCard,
    Outcome,
    Score,
    Span,
    Update,
    shift_size,
)

SHARED_FROM_TOKENS = 12


class SequenceGroup:
    """A job's sequences. It is also the handle by which the job's owner hears of it."""

    def __init__(self, job: Job, model: ModelCard, arrived_at: float) -> None:
        self.job, self.model, self.arrived_at = job, model, arrived_at
        self.client = job.client
        self.key = object()  # which its copies in forecasts share
        self.guides: Callable[[int], Guide] | None = None  # from a prompt's number
        self.alone_s = 0.0  # what it was forecast to take on an idle server
        self.due_at = math.inf  # its deadline
        self.cut_at = math.inf  # when it is ended with what it has
        self.pinned = False  # it may start once its model is loaded, and keeps that loaded
        self.prompts_read: frozenset[int] = frozenset()  # by number
        self.running, self.unfinished = 0, job.size
        self.sequences = [Sequence(self, index) for index in range(job.size)]

    @property
    def tokens_used(self) -> int:
        """As a reply's `usage` counts them: each prompt once, and every sample's new tokens."""
        sequences, samples = self.sequences, self.job.samples
        by_prompt = (sequences[at : at + samples] for at in range(0, len(sequences), samples))
        prompts = sum(max(each.prompt_read for each in same) for same in by_prompt)
        return prompts + sum(each.tokens_shown for each in sequences)


class Sequence:
    """One list of tokens, and a count of those that are in the KV cache."""

    def __init__(self, group: SequenceGroup, index: int) -> None:
        self.group, self.job, self.index = group, group.job, index
        self.prompt_number = index // self.job.samples
        self.token_ids = self.job.prompts[self.prompt_number].copy()
        self.cached = 0
        self.prompt_length = len(self.token_ids)
        self.max_length = self.prompt_length + self.job.max_tokens  # of `token_ids`
        self.kv_tokens = min(self.max_length, group.model.n_ctx)  # the most that it ever caches
        self.dropped = 0  # from `token_ids`, by context shifts
        self._new_ids: list[int] = []
        self._attempt = 0  # the times that tokens were taken back
        self.slot: int | None = None
        self.finish: FinishReason | None = None
        self._scores: list[Score] = []
        self._prompt_scores: list[Score] = []
        self._reported = 0  # of the new tokens
        self.prompt_read = 0  # the most of its prompt that was ever cached
        self.wanted = self.job.max_tokens  # of its new tokens, those before any stop string

    @property
    def uncached(self) -> int:
        return len(self.token_ids) - self.cached

    @property
    def generated(self) -> int:
        return len(self.token_ids) + self.dropped - self.prompt_length

    @property
    def spent(self) -> bool:
        """It has all its tokens. The last one drawn is never fed."""
        read = self.job.max_tokens > 0 or self.cached >= self.prompt_length
        return read and len(self.token_ids) >= self.max_length

    @property
    def scores_prompt(self) -> bool:
        return self.job.score_prompt and not (self.generated or self._attempt)

    @property
    def shares_prompt(self) -> bool:
        """Its prompt is worth reading once for all of its samples."""
        worthwhile = self.job.samples > 1 and self.prompt_length > SHARED_FROM_TOKENS
        return worthwhile and self.group.model.prefix_cache and not self.job.score_prompt

    @cached_property
    def guesser(self) -> Guesser:
        return Guesser()

    @cached_property
    def guide(self) -> Guide | None:
        return self.group.guides(self.prompt_number) if self.group.guides else None

    @cached_property
    def _random(self) -> RandomStream:
        return RandomStream(self.job.sampling, self.index % self.job.samples)

    @cached_property
    def _adjustments(self) -> LogitAdjustments:
        job, prompt_ids = self.job, self.job.prompts[self.prompt_number]
        min_tokens = job.min_tokens if job.stop_at_end_token else 0
        adjustments = LogitAdjustments(
            job.sampling, prompt_ids, self.group.model.end_ids, min_tokens
        )
        for token_id in self._new_ids:
            adjustments.count(token_id)
        return adjustments

    def span(self, count: int, guesses: tuple[int, ...] = ()) -> Span:
        """Feeds `count` of the uncached tokens. If those are the last, it draws the next one.

        It then also feeds any guesses at the tokens to come, and draws after each.
        """
        assert self.slot is not None
        job, start, end = self.job, self.cached, self.cached + count
        token_ids, draws = self.token_ids[start:end], []
        if end == len(self.token_ids) < self.max_length:
            # A draw that is made again needs another number, or it would favour the next token id.
            adjustments, number = self._adjustments, self.generated + (self._attempt << 32)
            mask = self.guide.mask() if self.guide else None
            draws.append(self._random.draw(number, adjustments.table, mask))
            for guess in guesses[: min(self.max_length - 1, self.kv_tokens) - end]:
                adjustments = adjustments.after(guess)
                token_ids.append(guess)
                draws.append(self._random.draw(number + len(draws), adjustments.table))
        scored = min(end + 1, self.prompt_length) if self.scores_prompt else 0
        next_ids = tuple(self.token_ids[start + 1 : scored])
        return Span(self.slot, start, token_ids, tuple(draws), job.top_logprobs, next_ids)

    def record(self, span: Span, outcome: Outcome) -> FinishReason | None:
        """Takes in a step's outcome, and returns the reason to finish if there is one.

        A draw counts only while every guess before it was right.
        """
        self.cached = min(span.start + len(span.token_ids), len(self.token_ids))
        self.prompt_read = max(self.prompt_read, min(self.cached, self.prompt_length))
        if span.next_ids:
            self._prompt_scores[span.start :] = outcome.scores[: len(span.next_ids)]
        guesses = span.token_ids[self.cached - span.start :]
        for number, token_id in enumerate(outcome.token_ids):
            self._adjustments.count(token_id)
            self.token_ids.append(token_id)
            self._new_ids.append(token_id)
            if outcome.scores:
                self._scores.append(outcome.scores[len(span.next_ids) + number])
            ends = self.job.stop_at_end_token and token_id in self.group.model.end_ids
            reason: FinishReason | None = "stop" if ends else "length" if self.spent else None
            if self.guide:
                keep, reason = self.guide.accept(token_id, reason)
                if keep < self.generated and not self._take_back(self.generated - keep):
                    return "content_filter"
            if reason:
                return reason
            if guesses[number : number + 1] != [token_id]:
                break
            self.cached += 1
        self.shift_if_full()
        return "length" if self.spent else None

    def shift_if_full(self) -> None:
        """Positions are absolute, so all that follows the pinned start is computed again."""
        pinned, n_ctx = self.job.pinned, self.group.model.n_ctx
        if pinned is not None and len(self.token_ids) > n_ctx and not self.spent:
            count = shift_size(n_ctx, pinned)
            del self.token_ids[pinned : pinned + count]
            self.cached, self.dropped = pinned, self.dropped + count
            self.max_length -= count
            self.__dict__.pop("guesser", None)

    def _take_back(self, count: int) -> bool:
        """Fails if those tokens reach back past a shift."""
        if self.dropped and count >= len(self.token_ids) - (self.job.pinned or 0):
            return False
        del (
            self.token_ids[-count:],
            self._new_ids[-count:],
            self._scores[-count:],
            self._adjustments,
        )
        self.cached = min(self.cached, len(self.token_ids) - 1)
        self._attempt += 1
        return True

    @property
    def reportable(self) -> int:
        guide = self.__dict__.get("guide")
        return (guide.certain if guide else len(self._new_ids)) - self._reported

    def report(self) -> Update:
        """All that is certain and has not been reported yet."""
        count = self.reportable
        new, self._reported = self._new_ids[self._reported :][:count], self._reported + count
        scores, self._scores = self._scores[:count], self._scores[count:]
        update = Update(self.index, new, scores, self._prompt_scores, self.finish)
        self._prompt_scores = []
        return update

    @property
    def has_reported(self) -> bool:
        return self._reported > 0

    @property
    def tokens_shown(self) -> int:
        return min(self._reported + self.reportable, self.wanted)
