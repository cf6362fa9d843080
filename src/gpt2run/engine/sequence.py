"""A job inside the engine, and the state of each of its sequences."""

import math
from functools import cached_property

from gpt2run.engine.sampling import LogitAdjustments, RandomStream
from gpt2run.engine.speculation import Guesser
from gpt2run.engine.types import FinishReason, Job, ModelCard, Outcome, Score, Span, Update

SHARED_FROM_TOKENS = 12


class SequenceGroup:
    """A job's sequences. It is also the handle by which the job's owner hears of it."""

    def __init__(self, job: Job, model: ModelCard, arrived_at: float) -> None:
        self.job, self.model, self.arrived_at = job, model, arrived_at
        self.client = job.client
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
        return prompts + sum(min(each.generated, each.wanted) for each in sequences)


class Sequence:
    """One list of tokens, and a count of those that are in the KV cache."""

    def __init__(self, group: SequenceGroup, index: int) -> None:
        self.group, self.job, self.index = group, group.job, index
        self.prompt_number = index // self.job.samples
        self.token_ids = self.job.prompts[self.prompt_number].copy()
        self.cached = 0
        self.prompt_length = len(self.token_ids)
        self.max_length = self.prompt_length + self.job.max_tokens
        self.slot: int | None = None
        self.finish: FinishReason | None = None
        self._scores: list[Score] = []
        self._prompt_scores: list[Score] = []
        self._reported = self.prompt_length
        self.prompt_read = 0  # the most of its prompt that was ever cached
        self.wanted = self.job.max_tokens  # of its new tokens, those before any stop string

    @property
    def uncached(self) -> int:
        return len(self.token_ids) - self.cached

    @property
    def generated(self) -> int:
        return len(self.token_ids) - self.prompt_length

    @property
    def spent(self) -> bool:
        """It has all its tokens. The last one drawn is never fed."""
        return len(self.token_ids) >= self.max_length and self.cached >= self.prompt_length

    @property
    def scores_prompt(self) -> bool:
        return self.job.score_prompt and not self.generated

    @property
    def shares_prompt(self) -> bool:
        """Its prompt is worth reading once for all of its samples."""
        worthwhile = self.job.samples > 1 and self.prompt_length > SHARED_FROM_TOKENS
        return worthwhile and self.group.model.prefix_cache and not self.job.score_prompt

    @cached_property
    def guesser(self) -> Guesser:
        return Guesser()

    @cached_property
    def _random(self) -> RandomStream:
        return RandomStream(self.job.sampling, self.index % self.job.samples)

    @cached_property
    def _adjustments(self) -> LogitAdjustments:
        job, prompt_ids = self.job, self.token_ids[: self.prompt_length]
        min_tokens = job.min_tokens if job.stop_at_end_token else 0
        return LogitAdjustments(job.sampling, prompt_ids, self.group.model.end_ids, min_tokens)

    def span(self, count: int, guesses: tuple[int, ...] = ()) -> Span:
        """Feeds `count` of the uncached tokens. If those are the last, it draws the next one.

        It then also feeds any guesses at the tokens to come, and draws after each.
        """
        assert self.slot is not None
        job, start, end = self.job, self.cached, self.cached + count
        token_ids, draws = self.token_ids[start:end], []
        if end == len(self.token_ids) < self.max_length:
            adjustments = self._adjustments
            draws.append(self._random.draw(self.generated, adjustments.table))
            for guess in guesses[: self.max_length - end - 1]:
                adjustments = adjustments.after(guess)
                token_ids.append(guess)
                draws.append(self._random.draw(self.generated + len(draws), adjustments.table))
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
            self.token_ids.append(token_id)
            self._adjustments.count(token_id)
            if outcome.scores:
                self._scores.append(outcome.scores[len(span.next_ids) + number])
            if self.job.stop_at_end_token and token_id in self.group.model.end_ids:
                return "stop"
            if guesses[number : number + 1] != [token_id]:
                break
            self.cached += 1
        return "length" if self.spent else None

    def report(self) -> Update:
        """All that has not been reported yet."""
        new = self.token_ids[self._reported :]
        update = Update(self.index, new, self._scores, self._prompt_scores, self.finish)
        self._reported, self._scores, self._prompt_scores = len(self.token_ids), [], []
        return update
