"""Decides at once whether a job may enter: by count, over all workers, and by deadline."""

import math
from contextlib import AbstractContextManager
from typing import NamedTuple

from gpt2run.engine.admission import places
from gpt2run.engine.admission.costs import Costs, work_of
from gpt2run.engine.admission.simulator import Simulator
from gpt2run.engine.scheduler import Scheduler
from gpt2run.engine.sequence import SequenceGroup
from gpt2run.engine.types import Job, ModelCard, Refusal, Refused

# The default deadline grows to this many times what a job would take alone.
DEFAULT_STRETCH = 3
# Until half of the slots are taken, others are refused for a request's sake only once it would take
# this many times what it takes alone. So one tight deadline cannot shut the gate.
LEAST_STRETCH = 2
# After this long without a step, what was learnt may be from a slower spell.
STALE_AFTER_S = 10
# A refusal answers for every request that is no easier, for at most this long.
REFUSAL_KEPT_S = 0.2


class _Verdict(NamedTuple):
    refusal: Refusal
    group: SequenceGroup
    until: float


class Gate:
    """One thread at a time may call it. It never holds up a step while it simulates."""

    def __init__(
        self,
        scheduler: Scheduler,
        lock: AbstractContextManager[object],
        costs: Costs,
        max_queue: int,
        default_deadline_s: float,
    ) -> None:
        """`lock` guards the scheduler. A default deadline of 0 is none."""
        self._scheduler, self._lock, self._costs = scheduler, lock, costs
        self._places = scheduler.max_batch + max_queue
        self._default_deadline_s = default_deadline_s or math.inf
        self._refusals: list[_Verdict] = []
        self.closed = False

    def require_open(self) -> None:
        if self.closed:
            raise Refused(Refusal("shutting_down", "the server is shutting down", 1, True))

    def require_a_place(self, client: str, size: int = 1) -> None:
        self.require_open()
        with self._lock:
            groups = self._scheduler.groups()
            if (excess := places.excess(groups, client, size, self._places)) <= 0:
                return
            running = self._scheduler.running or groups[0].sequences[:1]
            lengths = sorted((each.max_length - each.cached, each.cached) for each in running)
        # The running sequences end in the order of what they have left.
        steps = lengths[min(excess, len(lengths)) - 1][0]
        work = work_of((at + steps / 2, 1) for _, at in lengths)
        wait_s = steps * self._costs.step(groups[0].model).predict(work)
        inside = sum(group.unfinished for group in groups)
        message = f"the server is busy: {inside} sequences are running or waiting"
        any_request = size == 1 or places.excess(groups, client, 1, self._places) > 0
        raise Refused(Refusal("overloaded", message, wait_s, any_request))

    def reconsider(self) -> None:
        """Work has ended sooner than was forecast."""
        self._refusals = []

    def admit(self, job: Job, model: ModelCard, now: float, last_step_at: float) -> SequenceGroup:
        """The job's group, with its deadline set. Raises `Refused` unless it may enter."""
        self.require_open()
        if problem := self._problem(job, model):
            raise Refused(Refusal("invalid_request", problem))
        group, idle = SequenceGroup(job, model, now), not self._scheduler.has_work
        alone_s = group.alone_s = self._alone_s(group)
        load_s = 0 if self._is_loaded(model) else self._costs.load_s(model)
        if job.deadline_s is None:
            group.due_at = now + max(self._default_deadline_s, DEFAULT_STRETCH * (load_s + alone_s))
            group.cut_at = math.inf if idle and job.pinned is None else group.due_at
        else:
            group.due_at = group.cut_at = now + job.deadline_s - job.elapsed_s
            # A server that refused everything on an old estimate would never correct it.
            if idle and now - last_step_at > STALE_AFTER_S:
                alone_s = min(alone_s, job.max_tokens * self._costs.step(model).fastest_s)
            if alone_s > job.deadline_s:
                message = (
                    f"even alone this request needs about {alone_s * 1000:.0f} ms, and its "
                    f"deadline is {job.deadline_s * 1000:.0f}: raise it or ask for less"
                )
                raise Refused(Refusal("deadline_impossible", message))
            if now + load_s + alone_s > group.due_at:
                cause = "the model must be loaded first" if load_s else "the server was busy"
                message = f"{cause}, which leaves too little of this request's deadline"
                raise Refused(Refusal("overloaded", message, load_s))
        if not idle:
            self.require_a_place(job.client, job.size)
            self._require_time(group, now)
        return group

    def _problem(self, job: Job, model: ModelCard) -> str | None:
        """Workers validate requests. This is the last check that one cannot break a step."""
        if job.size > self._places:
            return f"a request may hold at most {self._places} sequences; got {job.size}"
        if job.size < 1 or job.max_tokens < 0 or not all(job.prompts):
            return "a request needs at least one sample, and a token in each prompt"
        for ids in (*job.prompts, job.sampling.logit_bias):
            if ids and not 0 <= min(ids) <= max(ids) < model.n_vocab:
                return f"token ids must be from 0 to {model.n_vocab - 1}"
        if not 0 <= (job.pinned or 0) <= min(model.n_ctx - 2, *map(len, job.prompts)):
            return "the pinned start must leave room in the context"
        if max(map(len, job.prompts)) + job.max_tokens * (job.pinned is None) > model.n_ctx:
            return f"the prompt and the new tokens must fit the context of {model.n_ctx}"
        return None

    def _is_loaded(self, model: ModelCard) -> bool:
        return model.name in self._scheduler.residency.resident

    def _alone_s(self, group: SequenceGroup) -> float:
        """Once its model is loaded."""
        max_batch, kv_bytes = self._scheduler.max_batch, self._scheduler.kv.budget_bytes
        alone = Simulator.idle(group.model, max_batch, self._costs, kv_bytes)
        alone.scheduler.add(SequenceGroup(group.job, group.model, 0))
        return max(end_s for end_s, _ in alone.ends())

    def _require_time(self, group: SequenceGroup, now: float) -> None:
        """Two cheap answers come first: a recent refusal, and time to spare for everyone."""
        self._refusals = [each for each in self._refusals if now < each.until]
        for verdict in self._refusals:
            if _no_easier(group, verdict.group):
                raise Refused(verdict.refusal)
        margin = self._costs.step(group.model).margin
        with self._lock:
            groups = [*self._scheduler.groups(), group]
            # Twice one after another, since a sequence that is paused may be computed again.
            longest_s = sum(
                2 * each.alone_s
                + self._costs.load_s(each.model) * (not self._is_loaded(each.model))
                for each in groups
            )
            if now + margin * longest_s <= min(each.due_at for each in groups):
                return
            present = self._scheduler.clone()
        if refusal := self._lateness(present, group, now, margin):
            until = now + min(refusal.retry_after_s or 0, REFUSAL_KEPT_S)
            self._refusals.append(_Verdict(refusal, group, until))
            raise Refused(refusal)

    def _lateness(
        self, present: Scheduler, group: SequenceGroup, now: float, margin: float
    ) -> Refusal | None:
        """A newcomer is refused only for lateness that it suffers or causes."""
        future, trial = present.clone(), SequenceGroup(group.job, group.model, now)
        future.add(trial)
        roomy = len(future.running) + future.waiting_count <= future.max_batch / 2
        at_risk: dict[object, float] = {}
        for end_s, ending in Simulator(future, self._costs).ends():
            if ending is trial and (late_s := now + margin * end_s - group.due_at) > 0:
                message = "the server is busy: taking this request would miss its deadline"
                return Refusal("overloaded", message, late_s)
            stretched_at = ending.arrived_at + LEAST_STRETCH * ending.alone_s * roomy
            if now + margin * end_s > max(ending.due_at, stretched_at) and not ending.unfinished:
                at_risk[ending.key] = end_s
        for end_s, ending in Simulator(present, self._costs).ends() if at_risk else ():
            if ending.unfinished or ending.key not in at_risk:
                continue
            delay_s = at_risk.pop(ending.key) - end_s
            if delay_s > 1e-9 and now + end_s <= ending.due_at:
                message = "the server is busy: this would miss another request's deadline"
                return Refusal("overloaded", message, end_s)
            if not at_risk:
                break
        return None


def _no_easier(group: SequenceGroup, refused: SequenceGroup) -> bool:
    ours, theirs = group.job, refused.job
    return (
        (ours.client, ours.size, group.model) == (theirs.client, theirs.size, refused.model)
        and ours.max_tokens >= theirs.max_tokens
        and min(map(len, ours.prompts)) >= max(map(len, theirs.prompts))
        and (ours.deadline_s or math.inf) <= (theirs.deadline_s or math.inf)
    )
