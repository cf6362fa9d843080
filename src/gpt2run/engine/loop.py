"""The step loop: schedule, run, record."""

import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from gpt2run.engine.admission.costs import Costs, work_done, work_of
from gpt2run.engine.admission.gate import Gate
from gpt2run.engine.residency import Load, Residency
from gpt2run.engine.scheduler import Scheduler, Step
from gpt2run.engine.sequence import Sequence, SequenceGroup
from gpt2run.engine.types import (
    Backend,
    FinishReason,
    Guide,
    Job,
    ModelCard,
    Outcome,
    Refused,
    Span,
    Update,
)

# Waking a worker for every token would take a tenth of the cores from the model.
REPORT_EVERY_S = 0.04
MOST_SCORES_HELD = 64  # for each sequence, since they are large


@dataclass(frozen=True)
class Limits:
    max_batch: int
    max_queue: int
    default_deadline_s: float = 0  # 0 is none
    weights_budget_bytes: float = math.inf
    kv_budget_bytes: float = math.inf


@dataclass
class Timing:
    """One model's step."""

    model: str
    seconds: float
    sequences: int
    prompt_tokens: int = 0
    new_tokens: int = 0
    guesses: int = 0
    right_guesses: int = 0
    first_token_waits_s: list[float] = field(default_factory=list)


@dataclass
class Progress:
    """What a round did, and what its caller must now do."""

    reports: list[tuple[SequenceGroup, Update]] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    load: Load | None = None  # answer with `loaded` or `load_failed`
    evicted: dict[str, Backend] = field(default_factory=dict)  # close these before that load


class Engine:
    """One thread calls `run_round`. Any other may call the rest, and never waits for a step."""

    def __init__(self, limits: Limits, costs: Costs, clock: Callable[[], float]) -> None:
        residency = Residency(limits.weights_budget_bytes)
        self.scheduler = Scheduler(limits.max_batch, residency, costs, limits.kv_budget_bytes)
        self._lock, self._admitting = threading.Lock(), threading.Lock()
        self.gate = Gate(
            self.scheduler, self._lock, costs, limits.max_queue, limits.default_deadline_s
        )
        self.rounds = 0
        self._costs, self._clock = costs, clock
        self._backends: dict[str, Backend] = {}
        self._changed = threading.Event()
        self._last_step_at = self._next_report_at = clock()
        self._stepping = False  # the last round stepped and left work for this one
        self._in_round = False
        self._ending: FinishReason | None = None

    @property
    def idle(self) -> bool:
        """A step that hangs is not idle, even when all its clients have left."""
        return not (self._in_round or self.scheduler.has_work)

    def submit(
        self, job: Job, model: ModelCard, guides: Callable[[int], Guide] | None = None
    ) -> SequenceGroup:
        """Raises `Refused` if the gate does."""
        with self._admitting:
            try:
                group = self.gate.admit(job, model, self._clock(), self._last_step_at)
            except Refused as refused:
                if refused.refusal.code == "overloaded":
                    self._begin_loading(model)
                raise
            group.guides = guides
            self._add(group)
        return group

    def _begin_loading(self, model: ModelCard) -> None:
        """With an empty job. Or requests whose deadlines have no room for a load never get in."""
        with self._lock:
            coming = {group.model.name for group in self.scheduler.waiting}
        if model.name not in self.scheduler.residency.resident and model.name not in coming:
            self._add(SequenceGroup(Job([[0]], 0), model, self._clock()))

    def _add(self, group: SequenceGroup) -> None:
        with self._lock:
            self.scheduler.add(group)
        self._changed.set()

    def cancel(
        self, group: SequenceGroup, index: int | None = None, reason: FinishReason = "cancelled"
    ) -> None:
        """Frees the slots of a job, or of one of its sequences. Nothing more is reported."""
        with self._lock:
            self._end(group.sequences if index is None else [group.sequences[index]], reason)

    def end_all(self, reason: FinishReason) -> None:
        """Has the next round end every sequence with what it has."""
        self._ending = reason

    def loaded(self, model: ModelCard, backend: Backend, seconds: float) -> None:
        with self._lock:
            self._backends[model.name] = backend
            self.scheduler.residency.loaded(model)
            self._costs.learn_load(model, seconds)
        self._changed.set()

    def load_failed(self, model: ModelCard) -> list[SequenceGroup]:
        """Drops the jobs that waited for it, and returns them."""
        with self._lock:
            self.scheduler.residency.loading = None
            groups = [each for each in self.scheduler.waiting if each.model.name == model.name]
            self._end([s for group in groups for s in group.sequences], "cancelled")
        self._changed.set()
        return groups

    def occupancy(self) -> tuple[int, int]:
        """Sequences running, and waiting."""
        with self._lock:
            return len(self.scheduler.running), self.scheduler.waiting_count

    def wait_for_work(self) -> None:
        """Jobs that only wait for a load still get a round now and then, for their deadlines."""
        if not self._stepping:
            self._changed.wait(REPORT_EVERY_S if self.scheduler.has_work else None)
        self._changed.clear()

    def run_round(self) -> Progress:
        """One step for each model that has a sequence running."""
        # Time between steps counts too: it is the scheduling, and other threads' turns.
        started_at = self._last_step_at if self._stepping else self._clock()
        self._in_round = True
        with self._lock:
            progress = Progress(self._end_overdue())
            steps, progress.load = self.scheduler.plan()
            if progress.load:
                progress.evicted = {name: self._backends.pop(name) for name in progress.load.evict}
            spans = {name: self._spans(step, started_at) for name, step in steps.items()}
            changes = self.scheduler.kv.take_changes()
        report_due = bool(steps) and started_at >= self._next_report_at
        if report_due:
            self._next_report_at = started_at + REPORT_EVERY_S

        for change in changes:
            change.apply(self._backends[change.model])
        for name, step in steps.items():
            outcomes = self._backends[name].step(spans[name])
            with self._lock:
                self._last_step_at = self._clock()
                timing = Timing(name, self._last_step_at - started_at, len(step))
                started_at = self._last_step_at
                work = work_done(spans[name])
                self._costs.step(step[0][0].group.model).learn(work, timing.seconds)
                for (sequence, _), span, outcome in zip(step, spans[name], outcomes, strict=True):
                    if self._record(sequence, span, outcome, timing, report_due):
                        progress.reports.append((sequence.group, sequence.report()))
            progress.timings.append(timing)
        self.rounds += 1
        self._in_round = False
        self._stepping = bool(steps) and self.scheduler.has_work
        return progress

    def _spans(self, step: Step, now: float) -> list[Span]:
        """A guess is fed if its chance of saving a token is worth the time that it adds."""
        model, scheduler = step[0][0].group.model, self.scheduler
        full = len(scheduler.running) >= max(scheduler.max_batch, 2)
        if not model.speculation or full or any(each.uncached > 1 for each, _ in step):
            return [sequence.span(count) for sequence, count in step]
        cost = self._costs.step(model)
        step_s = cost.predict(work_of((each.cached, 1) for each, _ in step))
        least_chance = min(max(cost.guess_s / step_s, 0.05), 0.25) * len(step)
        for each, _ in step:  # a miss must not make anyone late
            if now + cost.margin * step_s * (each.max_length - each.cached) > each.group.cut_at:
                least_chance = 1
        return [
            each.span(1)
            if each.guide and each.guide.steers
            else each.span(1, each.guesser.guess(each.token_ids, least_chance))
            for each, _ in step
        ]

    def _record(
        self, sequence: Sequence, span: Span, outcome: Outcome, timing: Timing, report_due: bool
    ) -> bool:
        """Returns whether there is something to report now."""
        if sequence.finish:  # cancelled during the step
            return False
        unread = sequence.prompt_length - sequence.dropped - span.start
        timing.prompt_tokens += len(span.token_ids[: max(0, unread)])
        before = sequence.generated
        reason = sequence.record(span, outcome)
        first = sequence.generated > 0 and not before
        timing.new_tokens += max(0, sequence.generated - before)
        timing.guesses += max(0, len(span.draws) - 1)
        timing.right_guesses += max(0, sequence.generated - before - 1)
        if first:
            timing.first_token_waits_s.append(self._last_step_at - sequence.group.arrived_at)
        if reason:
            self._end([sequence], reason)
        scored = sequence.job.top_logprobs is not None
        incremental = sequence.job.incremental or (
            scored and sequence.reportable >= MOST_SCORES_HELD
        )
        return bool(reason) or (
            incremental and sequence.reportable > 0 and (report_due or not sequence.has_reported)
        )

    def _end_overdue(self) -> list[tuple[SequenceGroup, Update]]:
        now = self._clock()
        overdue = [t for t in self.scheduler.groups() if self._ending or t.cut_at <= now]
        ended = self._end([s for t in overdue for s in t.sequences], self._ending or "deadline")
        return [(sequence.group, sequence.report()) for sequence in ended]

    def _end(self, sequences: list[Sequence], reason: FinishReason) -> list[Sequence]:
        unfinished = [sequence for sequence in sequences if not sequence.finish]
        for sequence in unfinished:
            sequence.finish = reason
            self.scheduler.remove(sequence)
        if unfinished and reason != "length":
            self.gate.reconsider()
        return unfinished
