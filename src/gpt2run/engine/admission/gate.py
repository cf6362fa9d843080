"""Decides at once whether a job may enter: by count, over all workers, and by deadline."""

import itertools
import math

from gpt2run.engine.admission.costs import Costs
from gpt2run.engine.admission.simulator import Simulator
from gpt2run.engine.residency import Residency
from gpt2run.engine.scheduler import Scheduler
from gpt2run.engine.sequence import SequenceGroup
from gpt2run.engine.types import Job, ModelCard, Refusal, Refused

# A shared machine's speed drifts, so a busy server promises only what fits with this to spare.
MARGIN = 1.25
SLOWDOWN_MARGIN = 1.1  # over the slowest recent spell, if that is more
# The default deadline grows to this many times what a job would take alone.
DEFAULT_STRETCH = 3
# After this long without a step, what was learnt may be from a slower spell.
STALE_AFTER_S = 10


class Gate:
    def __init__(
        self, scheduler: Scheduler, costs: Costs, max_queue: int, default_deadline_s: float
    ) -> None:
        """A default deadline of 0 is none."""
        self._scheduler, self._costs = scheduler, costs
        self._room = scheduler.max_batch + max_queue
        self._default_deadline_s = default_deadline_s or math.inf
        self.closed = False

    def require_open(self) -> None:
        if self.closed:
            raise Refused(Refusal("shutting_down", "the server is shutting down", 1))

    def admit(self, job: Job, model: ModelCard, now: float, last_step_at: float) -> SequenceGroup:
        """The job's group, with its deadline set. Raises `Refused` unless it may enter."""
        self.require_open()
        if problem := self._problem(job, model):
            raise Refused(Refusal("invalid_request", problem))
        group, idle = SequenceGroup(job, model, now), not self._scheduler.has_work
        alone_s = self._alone_s(group)
        if job.deadline_s is None:
            group.promised_at = now + max(self._default_deadline_s, DEFAULT_STRETCH * alone_s)
            group.cut_at = math.inf if idle else group.promised_at
        else:
            group.promised_at = group.cut_at = now + job.deadline_s
            # A server that refused everything on an old estimate would never correct it.
            if idle and now - last_step_at > STALE_AFTER_S:
                alone_s = min(alone_s, job.max_tokens * self._costs.step(model).fastest_s)
            if alone_s > job.deadline_s:
                message = (
                    f"even alone this request needs about {alone_s * 1000:.0f} ms, and its "
                    f"deadline leaves {max(0, job.deadline_s) * 1000:.0f}: raise it or ask for less"
                )
                raise Refused(Refusal("deadline_impossible", message))
        if not idle:
            self._require_room(job)
            self._require_time(group, now)
        return group

    def _problem(self, job: Job, model: ModelCard) -> str | None:
        """Workers validate requests. This is the last check that one cannot break a step."""
        if job.size > self._room:
            return f"a request may hold at most {self._room} sequences; got {job.size}"
        if job.size < 1 or job.max_tokens < 0 or not all(job.prompts):
            return "a request needs at least one sample, and a token in each prompt"
        for ids in (*job.prompts, job.sampling.logit_bias):
            if ids and not 0 <= min(ids) <= max(ids) < model.n_vocab:
                return f"token ids must be from 0 to {model.n_vocab - 1}"
        if max(map(len, job.prompts)) + job.max_tokens > model.n_ctx:
            return f"the prompt and the new tokens must fit the context of {model.n_ctx}"
        return None

    def _alone_s(self, group: SequenceGroup) -> float:
        alone = Scheduler(self._scheduler.max_batch, Residency(), self._scheduler.kv.budget_bytes)
        if group.model.name in self._scheduler.residency.resident:
            alone.residency.loaded(group.model)
        alone.add(group)
        return max(end_s for end_s, _ in Simulator(alone.clone(), self._costs).ends())

    def _require_room(self, job: Job) -> None:
        inside = len(self._scheduler.running) + self._scheduler.waiting_count
        if (excess := inside + job.size - self._room) > 0:
            ends = Simulator(self._scheduler.clone(), self._costs).ends()
            wait_s, _ = next(itertools.islice(ends, excess - 1, None))
            message = (
                f"the server is busy: {inside} of {self._room} sequences are running or waiting"
            )
            raise Refused(Refusal("overloaded", message, wait_s))

    def _require_time(self, group: SequenceGroup, now: float) -> None:
        if all(each.promised_at == math.inf for each in (group, *self._scheduler.groups())):
            return
        future = self._scheduler.clone()
        trial = SequenceGroup(group.job, group.model, now)
        trial.promised_at = group.promised_at
        future.add(trial)
        margin = max(MARGIN, SLOWDOWN_MARGIN * self._costs.step(group.model).slowdown)
        for end_s, ending in Simulator(future, self._costs).ends():
            late_s = now + margin * end_s - ending.promised_at
            if late_s <= 0 or (ending is not trial and ending.promised_at < now):
                continue
            # In time, either the work ahead has shrunk by the shortfall, or that job has gone.
            whose, wait_s = ("its", late_s) if ending is trial else ("another request's", end_s)
            message = f"the server is busy: taking this request would miss {whose} deadline"
            raise Refused(Refusal("overloaded", message, wait_s))
