"""Decides at once whether a job may enter: by count, over all workers, and by deadline."""

import math
from contextlib import AbstractContextManager

from gpt2run.engine.admission import places
from gpt2run.engine.admission.costs import Costs
from gpt2run.engine.admission.forecast import Forecast, forecast
from gpt2run.engine.scheduler import Scheduler
from gpt2run.engine.sequence import SequenceGroup
from gpt2run.engine.types import Job, ModelCard, Outlook, Refusal, Refused

DEFAULT_DEADLINE_S = 120  # A request has this long if neither it nor the owner sets a deadline.
# The default deadline grows to this many times what a job would take alone.
DEFAULT_STRETCH = 3
# Until half of the slots are taken, others are refused for a request's sake only once it would take
# this many times what it takes alone. So one tight deadline cannot shut the gate.
LEAST_STRETCH = 2
# After this long without a step, what was learnt may be from a slower spell.
STALE_AFTER_S = 10


class Gate:
    """One thread at a time may call it."""

    def __init__(
        self,
        scheduler: Scheduler,
        lock: AbstractContextManager[object],
        costs: Costs,
        max_queue: int,
        default_deadline_s: float,
        longest_s: float = math.inf,
    ) -> None:
        """`lock` guards the scheduler's lists. A default deadline of 0 is none.

        No request runs for more than `longest_s`, whatever its own deadline is.
        """
        self._scheduler, self._lock, self._costs = scheduler, lock, costs
        self._places = scheduler.max_batch + max_queue
        self._default_deadline_s = default_deadline_s or math.inf
        self._longest_s = longest_s
        self.closed = False

    def require_open(self) -> None:
        if self.closed:
            raise Refused(Refusal("shutting_down", "the server is shutting down", 1))

    def require_a_place(self, client: str, size: int = 1) -> None:
        self.require_open()
        groups = self._groups()
        if (excess := places.excess(groups, client, size, self._places)) <= 0:
            return
        ends_s = forecast(groups, self._scheduler, self._costs).ends_s
        leaving = sorted(end_s for group, end_s in ends_s.items() for _ in group.unfinished)
        wait_s = leaving[min(excess, len(leaving)) - 1] if leaving else 0
        outlook = None
        if leaving and places.excess(groups, client, 1, self._places) > 0:
            outlook = Outlook(leaving[0], any_client=_holds_nothing(client, groups))
        message = f"the server is busy: {len(leaving)} sequences are running or waiting"
        raise Refused(Refusal("overloaded", message, wait_s, outlook))

    def admit(self, group: SequenceGroup, since_last_step_s: float) -> None:
        """Sets the group's deadline. Raises `Refused` unless it may enter."""
        job, model, now = group.job, group.model, group.arrived_at
        self.require_open()
        if problem := self._problem(job, model):
            raise Refused(Refusal("invalid_request", problem))
        others, load_s = self._groups(), self._load_s(model)
        alone_s = group.alone_s = forecast([group], self._scheduler, self._costs).ends_s[group]
        if job.deadline_s is None or job.deadline_s > self._longest_s:
            allowed_s = max(self._default_deadline_s, DEFAULT_STRETCH * (load_s + alone_s))
            if load_s + alone_s <= self._longest_s:  # A longer one is let in, and then cut short.
                allowed_s = min(allowed_s, self._longest_s)
            group.due_at = now + allowed_s
            if job.open_ended:  # It was forecast as a usual reply, and may run to its full length.
                whole_s = alone_s * job.max_tokens / max(1, group.sequences[0].planned)
                allowed_s = max(allowed_s, DEFAULT_STRETCH * whole_s)
            cut_s = allowed_s if others or job.context_shift else math.inf
            group.cut_at = now + min(cut_s, self._longest_s)
        else:
            began_at = now if job.arrived_at is None else job.arrived_at
            group.due_at = group.cut_at = began_at + job.deadline_s
            # A server that refused everything on an old estimate would never correct it.
            if not others and since_last_step_s > STALE_AFTER_S:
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
        if others:
            self.require_a_place(job.client, job.size)
            self._require_time(group, others)

    def _groups(self) -> list[SequenceGroup]:
        with self._lock:
            groups = self._scheduler.groups()
        return [group for group in groups if group.unfinished]

    def _problem(self, job: Job, model: ModelCard) -> str | None:
        """Workers validate requests. This is the last check that one cannot break a step."""
        if job.size > self._places:
            return f"a request may hold at most {self._places} sequences; got {job.size}"
        if job.size < 1 or job.max_tokens < 0 or not all(job.prompts):
            return "a request needs at least one sample, and a token in each prompt"
        for ids in (*job.prompts, job.sampling.logit_bias):
            if ids and not 0 <= min(ids) <= max(ids) < model.n_vocab:
                return f"token ids must be from 0 to {model.n_vocab - 1}"
        if not 0 <= job.keep_tokens <= min(model.n_ctx - 2, *map(len, job.prompts)):
            return "the kept start must leave room in the context"
        new_tokens = 0 if job.context_shift else job.max_tokens
        if max(map(len, job.prompts)) + new_tokens > model.n_ctx:
            return f"the prompt and the new tokens must fit the context of {model.n_ctx}"
        return None

    def _load_s(self, model: ModelCard) -> float:
        return 0 if model.name in self._scheduler.residency.resident else self._costs.load_s(model)

    def _require_time(self, group: SequenceGroup, others: list[SequenceGroup]) -> None:
        """A newcomer is refused only for lateness that it suffers or causes."""
        now, margin = group.arrived_at, self._costs.step(group.model).margin
        if min(each.due_at for each in (group, *others)) == math.inf:
            return
        own = future = self._forecast([*others, group])
        # Unless a queue came in one burst, more will follow it. A request that was let in with no
        # time to spare for them would shut them all out.
        ages_s = sorted(now - each.arrived_at for each in others)
        if stays_full := 0 < future.queue_s < 2 * ages_s[len(ages_s) // 2]:
            own = self._forecast([*others, group], stays_full)
        if (late_s := now + margin * own.ends_s[group] - group.due_at) > 0:
            message = "the server is busy: taking this request would miss its deadline"
            outlook = self._outlook(group, others, future.queue_s, margin, stays_full)
            raise Refused(Refusal("overloaded", message, late_s, outlook))
        inside = sum(len(each.unfinished) for each in future.ends_s)
        stretch = LEAST_STRETCH if inside <= self._scheduler.max_batch / 2 else 0
        at_risk = [
            each
            for each in others
            if now + margin * future.ends_s.get(each, 0)
            > max(each.due_at, each.arrived_at + stretch * each.alone_s)
        ]
        present = self._forecast(others).ends_s if at_risk else {}
        for each in at_risk:
            end_s = present.get(each, math.inf)
            if now + end_s <= each.due_at and future.ends_s[each] > end_s + 1e-9:
                message = "the server is busy: this would miss another request's deadline"
                # One that is at risk as it is stays so until the time left has shrunk enough.
                short_s, outlook = now + margin * end_s - each.due_at, None
                if short_s > 0 and not stretch and group.job.deadline_s:
                    stands_s = min(end_s, short_s / (margin - 1)) / 2
                    outlook = Outlook(stands_s, False, 1, group.job.deadline_s)
                raise Refused(Refusal("overloaded", message, end_s, outlook))

    def _forecast(self, groups: list[SequenceGroup], stays_full: bool = False) -> Forecast:
        """Loads run one at a time, and one that needs room waits for the work before it."""
        found = forecast(groups, self._scheduler, self._costs, stays_full)
        residency, loads_s, before_s = self._scheduler.residency, {}, 0.0
        with self._lock:
            crowded = {g for g in groups if not (g.holds_model or residency.has_room(g.model))}
        for group in sorted(found.ends_s, key=lambda group: group.arrived_at):
            if load_s := self._load_s(group.model):
                loads_s[group.model.name] = load_s
                if group in crowded:
                    found.ends_s[group] = max(found.ends_s[group], before_s + group.alone_s)
                found.ends_s[group] += sum(loads_s.values())
            else:
                before_s = max(before_s, found.ends_s[group])
        return found

    def _outlook(
        self,
        group: SequenceGroup,
        others: list[SequenceGroup],
        queue_s: float,
        margin: float,
        stays_full: bool,
    ) -> Outlook | None:
        """The shorter requests that would be late too, even with no prompt.

        The refusal stands for half of the time that the queue will last, so no slot goes unused.
        """
        job, now = group.job, group.arrived_at
        if job.deadline_s is None or job.size > 1 or not queue_s:
            return None

        def end_s(tokens: int) -> float:
            probe = SequenceGroup(Job([[0]], tokens, client=job.client), group.model, now)
            return self._forecast([*others, probe], stays_full).ends_s[probe]

        allowed_s, longest_s = (group.due_at - now) / margin, end_s(job.max_tokens)
        if longest_s <= allowed_s:
            return None
        share = (allowed_s - queue_s) / (longest_s - queue_s) if allowed_s > queue_s else 0
        least = min(job.max_tokens, math.ceil(share * job.max_tokens) + 1)
        if least < job.max_tokens and end_s(least) <= allowed_s:
            least = job.max_tokens
        return Outlook(queue_s / 2, _holds_nothing(job.client, others), least, job.deadline_s)


def _holds_nothing(client: str, groups: list[SequenceGroup]) -> bool:
    """No other client is better placed than one that has nothing inside."""
    return all(group.client != client for group in groups)
