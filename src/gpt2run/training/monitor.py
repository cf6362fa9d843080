"""Says how a run is going, at each step and each save, and keeps its best step."""

import logging
import re
import shutil
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from gpt2run.console.wording import excerpt
from gpt2run.models.filenames import step_of
from gpt2run.text.template import Template
from gpt2run.text.tokenizer import Tokenizer
from gpt2run.text.vocabulary import END_OF_TEXT
from gpt2run.training.history import Best, History, Save

if TYPE_CHECKING:
    from gpt2run.training.probe import Probe

log = logging.getLogger(__name__)

SAMPLES, SAMPLES_SHOWN, SAMPLE_TOKENS = 8, 3, 48


@dataclass(frozen=True)
class Course:
    first_step: int  # the last that was done before
    last_step: int
    save_every: int
    passes_a_step: float
    window: int
    held_out_ids: list[int]
    tokenizer: Tokenizer
    n_ctx: int
    template: Template  # how samples start, and any pattern that they should fit


class Monitor:
    def __init__(
        self,
        run: Path,
        history: History,
        course: Course,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._run, self._history, self._course, self._clock = run, history, course, clock
        history.saves = [save for save in history.saves if save.step <= course.first_step]
        last = history.saves[-1] if history.saves else None
        self._counted = (last.step, last.passes) if last else (0, 0.0)
        self._losses: list[float] = []
        self._started_at: float | None = None
        self._candidate = history.best

    def after_step(self, step: int, loss: float, average: float, probe: "Probe") -> None:
        """gpt-2-simple saves a step after this, and deletes it when it saves the next."""
        course = self._course
        self._keep_best(copy=True)
        self._losses.append(loss)
        passes = self._counted[1] + (step - self._counted[0]) * course.passes_a_step
        left = self._time_left(step)
        log.info("Step %d: loss %.2f, average %.2f, pass %.1f%s", step, loss, average, passes, left)
        if step % course.save_every == 0 or step == course.last_step:
            self._report(step, passes, probe)

    def finish(self) -> None:
        self._keep_best(copy=False)
        self._history.write(self._run)

    def _time_left(self, step: int) -> str:
        """The first step also builds the graph, so it is not timed."""
        now, course = self._clock(), self._course
        if self._started_at is None or step == course.last_step:
            self._started_at = now
            return ""
        step_s = (now - self._started_at) / (step - course.first_step - 1)
        minutes, seconds = divmod(round(step_s * (course.last_step - step)), 60)
        return f", {minutes // 60}:{minutes % 60:02}:{seconds:02} left"

    def _report(self, step: int, passes: float, probe: "Probe") -> None:
        course, history = self._course, self._history
        held = probe.loss(course.held_out_ids, course.window) if course.held_out_ids else None
        samples, fitting = self._sample(probe)
        save = Save(step, passes, statistics.fmean(self._losses), held, samples, fitting)
        self._losses = []
        facts = [f"training loss {save.loss:.2f}"]
        if held is not None:
            facts.append(f"held-out loss {held:.2f}")
            if not history.best or held < history.best.held_out_loss:
                self._candidate = Best(step, held, f"model-{step}")
                facts[-1] += " (the best so far)"
        if fitting is not None:
            facts.append(f"{fitting} of {len(samples)} samples fit the format")
        log.info("Saving step %d: %s", step, ", ".join(facts))
        for sample in samples[:SAMPLES_SHOWN]:
            log.info("  %s", excerpt(sample, 200))
        if history.best and history.is_memorising(save):
            log.warning(
                "the model has begun to memorise: its held-out loss was lower at step %d (%.2f), "
                "which is kept. More text will help, and more steps will not.",
                *(history.best.step, history.best.held_out_loss),
            )
        history.saves.append(save)
        history.write(self._run)

    def _sample(self, probe: "Probe") -> tuple[list[str], int | None]:
        """Nothing holds them to the pattern, so they show what the model has learnt."""
        course, template = self._course, self._course.template
        filled = template.fill({})
        prompt_ids = course.tokenizer.encode(filled.prompt)[-(course.n_ctx // 2) :]
        length = min(template.length or SAMPLE_TOKENS, course.n_ctx - len(prompt_ids))
        drawn = probe.samples(prompt_ids, length, SAMPLES if template.pattern else SAMPLES_SHOWN)
        parts = [course.tokenizer.decode(ids).partition(END_OF_TEXT) for ids in drawn]
        samples = [filled.opening + text for text, _, _ in parts]
        if not (pattern := template.pattern):
            return samples, None
        return samples, sum(bool(end and re.fullmatch(pattern, text)) for text, end, _ in parts)

    def _keep_best(self, copy: bool) -> None:
        """The last step needs no copy, because nothing is going to delete it."""
        best, self._candidate = self._candidate, None
        if not best or best.label.startswith("best") or not (files := self._files(best.label)):
            return
        if copy:
            best = Best(best.step, best.held_out_loss, f"best-{best.step}")
            for file in files:  # the index comes last, and makes the step whole
                draft = shutil.copyfile(file, self._run / ".best")
                draft.replace(self._run / f"{best.label}{file.suffix}")
        earlier, self._history.best = self._history.best, best
        self._history.write(self._run)
        if earlier and earlier.label.startswith("best") and earlier.label != best.label:
            for file in self._files(earlier.label):
                file.unlink()

    def _files(self, label: str) -> list[Path]:
        return sorted(file for file in self._run.iterdir() if step_of(file.name) == label)
