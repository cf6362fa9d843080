"""Sets a run up, new or resumed, and trains it."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from gpt2run.backend.device import Device
from gpt2run.console.wording import counted
from gpt2run.errors import UserError
from gpt2run.host.folders import scratch_folder
from gpt2run.host.machine import return_freed_memory
from gpt2run.host.tensorflow_import import tf
from gpt2run.models.filenames import ADAPTER_CONFIG, step_of
from gpt2run.models.read_model import unpacked
from gpt2run.models.rule_files import read_index
from gpt2run.models.shape import Floats
from gpt2run.models.sources import resolve
from gpt2run.text.tokenizer import Tokenizer
from gpt2run.training.corpus import Corpus
from gpt2run.training.interruptions import stop_requests
from gpt2run.training.learners.base import Learner
from gpt2run.training.learners.full import FullLearner
from gpt2run.training.learners.lora import LoraLearner
from gpt2run.training.lessons import Lessons, lessons_of
from gpt2run.training.loop import Ending, Loop, Schedule, duration
from gpt2run.training.report import Report, tell
from gpt2run.training.runs import base_model
from gpt2run.training.runs.adapter_run import AdapterRun
from gpt2run.training.runs.folder import RunFolder, locked, saved_steps
from gpt2run.training.runs.history import Best, History, read_history
from gpt2run.training.runs.kind import Kind
from gpt2run.training.runs.simple_run import SimpleRun, last_step

if TYPE_CHECKING:
    from gpt2run.settings import Settings

log = logging.getLogger(__name__)

ADAPTER_RATE, FULL_RATE = 5e-4, 1e-4
ROWS_A_STEP = 4
LEAST_SAVE_EVERY, MOST_SAVE_EVERY = 10, 100  # Between these, a run is saved once in a pass.
UNMEASURED_PASSES = 5  # A run takes this many if nothing else would end it.
TEXTS_SHOWN = 3


@dataclass(frozen=True)
class Training:
    """What was asked for. None stands for a default that depends on the run and its text."""

    source: str = "124M"  # A run that exists has its own model, and its own kind.
    full: bool = False
    steps: int | None = None
    passes: float | None = None
    minutes: float | None = None
    learning_rate: float | None = None
    batch_size: int | None = None
    accumulate: int = 1
    window: int | None = None
    save_every: int | None = None
    held_out: float = 0.1


class Outcome(NamedTuple):
    ending: Ending
    step: int  # This is the last that the run holds.
    best: Best | None


class Preview(NamedTuple):
    texts: list[str]  # The model would see these first.
    template_text: str | None


def finetune(
    read: Callable[[], Corpus], out: Path, training: Training, settings: "Settings"
) -> Outcome:
    """The corpus is read here, so that it can be freed before the model takes its memory."""
    with locked(out), _set_up(read, out, training, settings, writes=True) as (run, loop, *_):
        with stop_requests() as is_stopped:
            ending = loop.train(is_stopped)
        return Outcome(ending, run.step, run.best)


def preview(
    read: Callable[[], Corpus], out: Path, training: Training, settings: "Settings"
) -> Preview:
    """It writes nothing into `out`."""
    with _set_up(read, out, training, settings, writes=False) as (_, _, lessons, tokenizer):
        examples = lessons.examples.training
        shown = [examples[at].ids.tolist() for at in range(min(TEXTS_SHOWN, examples.size))]
        return Preview(list(map(tokenizer.decode, shown)), lessons.template_text)


@contextmanager
def _set_up(
    read: Callable[[], Corpus], out: Path, training: Training, settings: "Settings", writes: bool
) -> Iterator[tuple[RunFolder, Loop, Lessons, Tokenizer]]:
    with ExitStack() as stack:
        corpus, scratch = read(), stack.enter_context(scratch_folder(settings.cache_dir))
        run, weights = _open_run(out, corpus, training, scratch)
        tokenizer = Tokenizer(run.kind.checkpoint.vocabulary)
        lessons = lessons_of(corpus, run, tokenizer, training.window)
        schedule = _schedule(training, run, lessons, corpus.is_rows)
        if writes:
            run.begin(corpus, lessons.template_text)
        del corpus
        return_freed_memory()
        try:
            batch_size = schedule.examples_a_step // training.accumulate
            learner = stack.enter_context(closing(_learner(run.kind, batch_size, settings)))
            report = Report(learner, lessons.examples.held_out, tokenizer, lessons.sample_start)
            loop = Loop(learner, lessons.examples.training, schedule, run, report)
            if weights:
                learner.set_weights(weights)
            if run.step and writes:
                _resume(run, learner, report, lessons.examples.held_out_crc, loop.passes)
            run.history.held_out_crc = lessons.examples.held_out_crc
            _announce(schedule, lessons, loop.trial_step_s())
            yield run, loop, lessons, tokenizer
        except tf.errors.ResourceExhaustedError:
            raise UserError("out of memory: lower --window or --batch-size") from None


def _open_run(
    out: Path, corpus: Corpus, training: Training, scratch: Path
) -> tuple[RunFolder, Mapping[str, Floats] | None]:
    """Also gives an adapter's weights, if it does not start from nothing."""
    form, steps = corpus.format.text if corpus.format else None, saved_steps(out)
    if not steps:
        history = History(form, training.held_out)
        source = unpacked(resolve.fetch(training.source, scratch), scratch)
        inherited = read_index(source.parent if step_of(source.name) else source)
        if not training.full:
            adapter, weights = base_model.new_adapter_run(source, out, scratch)
            return RunFolder(out, adapter, history, 0, inherited), weights
        start = SimpleRun(base_model.read_checkpoint(source, scratch), scratch)
        return RunFolder(out, start, history, 0, inherited), None

    history = read_history(out) or History(form, 0)  # That run has seen all of its text.
    if history.format not in (None, form):
        raise UserError(
            f"{out} was trained with --format {history.format!r}, which its template relies on. "
            "Give that again, or name a new folder and give this one as --model."
        )
    history.format = form
    resumed = (
        base_model.resumed_adapter_run(out, scratch) if (out / ADAPTER_CONFIG).exists() else None
    )
    if resumed and training.full:
        raise UserError(f"{out} is an adapter. Leave --full out, or name a new folder for it.")
    if not resumed and (last := last_step(out, bool(history.best))) in steps:
        steps = steps[steps.index(last) :]
    for step in steps:
        try:
            kind = resumed or SimpleRun.at_step(out, f"model-{step}", scratch)
            weights = kind.read(out, f"model-{step}")
        except UserError as problem:
            if step == steps[-1]:
                raise
            log.warning("%s is damaged, so the run cannot go on from it", out / f"model-{step}")
            log.debug("%s", problem)
            continue
        log.info("Resuming %s from step %d", out, step)
        return RunFolder(out, kind, history, step), weights if resumed else None
    raise AssertionError


def _schedule(training: Training, run: RunFolder, lessons: Lessons, is_rows: bool) -> Schedule:
    is_adapter, (examples, held_out) = isinstance(run.kind, AdapterRun), lessons.examples
    batch_size = training.batch_size or (ROWS_A_STEP if is_adapter and is_rows else 1)
    examples_a_step, passes = batch_size * training.accumulate, training.passes
    if not (held_out or training.steps or passes or training.minutes):
        passes = UNMEASURED_PASSES
    pass_steps = math.ceil(examples.size / examples_a_step)
    return Schedule(
        training.learning_rate or (ADAPTER_RATE if is_adapter else FULL_RATE),
        examples_a_step,
        training.save_every or min(max(pass_steps, LEAST_SAVE_EVERY), MOST_SAVE_EVERY),
        *(training.steps, passes, training.minutes),
    )


def _learner(kind: Kind, batch_size: int, settings: "Settings") -> Learner:
    device = Device(settings)
    if not isinstance(kind, AdapterRun):
        return FullLearner(kind.checkpoint, batch_size, device.threads, bool(device.card))
    in_int8 = not device.card and settings.precision in ("auto", "int8")
    kernels = device.kernels if in_int8 else None
    return LoraLearner(kind.checkpoint, kernels, device.threads, bool(device.card))


def _resume(run: RunFolder, learner: Learner, report: Report, crc: int, passes: float) -> None:
    """Finishes what a crash left undone, and measures again if the held-out text changed."""
    history, is_other_text = run.history, crc != run.history.held_out_crc
    try:
        learner.set_optimiser_state(run.optimiser_state() or {})
    except (KeyError, ValueError):
        log.info("Step %d has no state of the optimiser, which starts afresh", run.step)
    if best := history.best:
        history.best = None
        try:
            weights = run.kind.read(run.path, best.label)
        except UserError:
            log.warning("%s, the best step, is damaged or gone", run.path / best.label)
        else:
            loss: float | None = best.held_out_loss
            if is_other_text:
                current = learner.weights()
                learner.set_weights(weights)
                loss = report.held_out_loss()
                learner.set_weights(current)
            history.best = None if loss is None else Best(best.step, loss, best.label)
    history.held_out_crc = crc
    known = next((save for save in history.saves if save.step == run.step), None)
    if known and not is_other_text:
        run.record(known)
        return
    history.measured_from = run.step if is_other_text else history.measured_from
    run.record(save := report.measure(run.step, passes, known.loss if known else None, False))
    if save.held_out_loss is not None:
        tell(save, history)


def _announce(schedule: Schedule, lessons: Lessons, step_s: float) -> None:
    steps = math.ceil(lessons.examples.training.size / schedule.examples_a_step)
    ends = [
        f"at step {schedule.steps}" if schedule.steps else "",
        f"at pass {schedule.passes:g}" if schedule.passes else "",
        f"after {duration(60 * schedule.minutes)}" if schedule.minutes else "",
    ]
    if lessons.examples.held_out and not (schedule.steps or schedule.passes):
        ends.insert(0, "when the held-out loss stops improving")
    log.info(
        "A pass over the text is %s, and takes about %s. Training ends %s.",
        *(counted(steps, "step"), duration(steps * step_s), ", or ".join(filter(None, ends))),
    )
