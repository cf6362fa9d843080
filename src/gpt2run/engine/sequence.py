"""A job inside the engine, and the state of each of its sequences."""

import math
from functools import cached_property

from gpt2run.engine.sampling import LogitAdjustments, RandomStream
from gpt2run.engine.types import FinishReason, Job, ModelCard, Outcome, Score, Span, Update


class SequenceGroup:
    """A job's sequences. It is also the handle by which the job's owner hears of it."""

    def __init__(self, job: Job, model: ModelCard, arrived_at: float) -> None:
        self.job, self.model, self.arrived_at = job, model, arrived_at
        self.promised_at = math.inf  # later arrivals may not delay it beyond this
        self.cut_at = math.inf  # when it is ended with what it has
        self.pinned = False  # it may start once its model is loaded, and keeps that loaded
        self.running, self.unfinished = 0, job.size
        self.sequences = [Sequence(self, index) for index in range(job.size)]


class Sequence:
    def __init__(self, group: SequenceGroup, index: int) -> None:
        self.group, self.job, self.index = group, group.job, index
        self.prompt_ids = self.job.prompts[index // self.job.samples]
        self.slot: int | None = None
        self.fed = 0  # tokens that are in the cache
        self.prompt_left, self.tokens_left = len(self.prompt_ids), self.job.max_tokens
        self.generated: list[int] = []
        self.finish: FinishReason | None = None
        self._random = RandomStream(self.job.sampling, index % self.job.samples)
        self._scores: list[Score] = []
        self._prompt_scores: list[Score] = []
        self._reported = 0

    @cached_property
    def _adjustments(self) -> LogitAdjustments:
        adjustments = LogitAdjustments(self.job.sampling, self.prompt_ids)
        if self.job.min_tokens and self.job.stop_at_end_token:
            adjustments.ban(self.group.model.end_id)
        return adjustments

    def span(self, count: int) -> Span:
        """The next `count` tokens of the prompt, or once that is fed the last one drawn."""
        assert self.slot is not None
        job, end = self.job, self.fed + count
        token_ids = self.generated[-1:] or self.prompt_ids[self.fed : end]
        next_ids = self.prompt_ids[self.fed + 1 : end + 1] if job.score_prompt else ()
        draws = end >= len(self.prompt_ids) and job.max_tokens > 0
        draw = self._random.draw(len(self.generated)) if draws else None
        return Span(
            self.slot,
            self.fed,
            token_ids,
            draw,
            self._adjustments.table,
            job.top_logprobs,
            next_ids,
        )

    def advance(self, count: int) -> None:
        """Counts tokens as fed. Each from the prompt's last onwards yields a new one."""
        self.fed += count
        if count >= self.prompt_left:
            self.tokens_left -= count - max(0, self.prompt_left - 1)
        self.prompt_left = max(0, self.prompt_left - count)

    @property
    def spent(self) -> bool:
        return self.tokens_left <= 0 and not self.prompt_left

    def record(self, span: Span, outcome: Outcome) -> FinishReason | None:
        """Takes in a step's outcome, and returns the reason to finish if there is one."""
        self.advance(len(span.token_ids))
        if outcome.scores:
            self._prompt_scores += outcome.scores[: len(span.next_ids)]
            self._scores += outcome.scores[len(span.next_ids) :]
        if outcome.token_id is None:
            return "length" if self.spent else None
        self.generated.append(outcome.token_id)
        self._adjustments.count(outcome.token_id)
        if len(self.generated) == self.job.min_tokens:
            self._adjustments.ban(None)
        if outcome.token_id == self.group.model.end_id and self.job.stop_at_end_token:
            return "stop"
        return "length" if self.spent else None

    def report(self) -> Update:
        """All that has not been reported yet."""
        new = self.generated[self._reported :]
        update = Update(self.index, new, self._scores, self._prompt_scores, self.finish)
        self._reported, self._scores, self._prompt_scores = len(self.generated), [], []
        return update
