"""A run's folder, which one process writes at a time, and which is whole at every moment.

A save first puts its step's files in place. Then the history names the step, then the folder stands
for its best step, and only then does anything older go.
"""

import contextlib
import fcntl
import logging
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from gpt2run.errors import UserError
from gpt2run.models.filenames import ADAPTER_CONFIG, BASE_DIGEST, VOCABULARY, step_of
from gpt2run.models.rule_files import read_index, template_paths
from gpt2run.models.shape import Floats
from gpt2run.text.filenames import CORPUS_FILE, TEMPLATE_FILE
from gpt2run.text.template_file import read_template
from gpt2run.training.corpus import Corpus
from gpt2run.training.runs.files import drafting, put
from gpt2run.training.runs.history import HISTORY_FILE, PLOT_FILE, Best, History, Save
from gpt2run.training.runs.kind import Kind

log = logging.getLogger(__name__)

LOCK_FILE, OLD_TEMPLATE_FILE = ".lock", "template.old"
# These describe a model or hold an export's weights, and a new run writes its own.
MODEL_FILE = re.compile(
    r"(config|generation_config|hparams|encoder|vocab|vocabulary|tokenizer|tokenizer_config"
    r"|special_tokens_map|added_tokens)\.json|vocab\.bpe|merges\.txt|chat_template\.jinja"
    r"|(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
)
_BEFORE_THE_FIRST_SAVE = (
    *("hparams.json", "encoder.json", "vocab.bpe", VOCABULARY, "events.", ".", "optimizer-"),
    *(TEMPLATE_FILE, OLD_TEMPLATE_FILE, CORPUS_FILE, HISTORY_FILE, PLOT_FILE, BASE_DIGEST),
)


def saved_steps(run: Path) -> list[int]:
    """Those that have files, from the last down. Raises unless the folder is new or a run's."""
    if run.is_file():
        raise UserError(f"{run} is a file. Name a new folder, or a run to resume.")
    names = sorted(file.name for file in run.iterdir()) if run.exists() else []
    if HISTORY_FILE in names and not any(n == "checkpoint" or n.endswith(".index") for n in names):
        # A first save that was killed may have left its data without an index.
        names = [name for name in names if not re.fullmatch(r"model-[0-9]+\.data-.*", name)]
    labels = (re.fullmatch(r"model-([0-9]+)", step_of(name) or "") for name in names)
    if steps := {int(label[1]) for label in labels if label}:
        return sorted(steps, reverse=True)
    if HISTORY_FILE in names and ADAPTER_CONFIG in names and not any(map(_is_learnt, names)):
        return []  # It may hold its base model too.
    # A first save that filled the disk may have left TensorFlow's temporary files.
    names = [name for name in names if not re.match(r"model-\d+.*(_temp|\.tempstate)", name)]
    if others := [name for name in names if not name.startswith(_BEFORE_THE_FIRST_SAVE)]:
        raise UserError(f"{run} holds {others[0]} and no run to resume. Name a new folder.")
    return []


def _is_learnt(name: str) -> bool:
    return name.startswith("adapter_model") or bool(step_of(name))


@contextlib.contextmanager
def locked(run: Path) -> Iterator[None]:
    """A folder that is made here and stays empty goes again."""
    saved_steps(run)
    with contextlib.ExitStack() as stack:
        is_new = not run.exists()
        try:
            run.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((run / LOCK_FILE).open("ab"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"another run is training into {run}; stop it, or name a new folder"
            ) from None
        except OSError as error:
            raise UserError(f"cannot write to {run}: {error.strerror}") from None
        try:
            yield
        finally:
            if is_new and [file.name for file in run.iterdir()] == [LOCK_FILE]:
                shutil.rmtree(run, ignore_errors=True)


class RunFolder:
    def __init__(
        self, path: Path, kind: Kind, history: History, step: int, inherited: bytes = b""
    ) -> None:
        """`step` is the one that training goes on from. Its files are never removed.

        `inherited` has the hashes of the text that a new run's model has already learnt.
        """
        self._inherited = inherited
        self.path, self.kind, self.history, self.step = path, kind, history, step
        self._first_step = step

    @property
    def best(self) -> Best | None:
        return self.history.best

    def begin(self, corpus: Corpus, template_text: str | None) -> None:
        """A resumed run keeps its owner's template. Rows that were learnt before stay protected."""
        self.history.write(self.path)
        if not self.step:
            # A start that saved nothing may have been for another model.
            left = [file for file in self.path.iterdir() if MODEL_FILE.fullmatch(file.name)]
            for file in (*left, self.path / ADAPTER_CONFIG, self.path / BASE_DIGEST):
                file.unlink(missing_ok=True)
            with drafting(self.path) as drafts:
                self.kind.describe(drafts)
        if template_text is None:
            return
        path, *_ = template_paths(self.path) or [self.path / TEMPLATE_FILE]
        if not (self.step and path.exists()):
            if path.exists() and path.read_bytes() != template_text.encode():
                moved = path.replace(self.path / OLD_TEMPLATE_FILE)
                log.warning("moved the earlier template to %s", moved)
            put(path, template_text.encode())
            log.info("Wrote %s", path)
        template = read_template(path)
        index = np.frombuffer(corpus.index(template.max_copied_words, template), "<u8")
        earlier = read_index(self.path) if self.step else self._inherited
        both = np.union1d(np.frombuffer(earlier, "<u8")[1:], index[1:])
        put(self.path / CORPUS_FILE, np.concatenate([index[:1], both]).tobytes())

    def optimiser_state(self) -> dict[str, Any] | None:
        try:
            return load_file(self.path / _optimiser_file(self.step))
        except (OSError, SafetensorError):
            return None

    def save(self, save: Save, weights: Mapping[str, Floats], optimiser: dict[str, Any]) -> None:
        with drafting(self.path) as drafts:
            save_file(optimiser, drafts / _optimiser_file(save.step))
        with drafting(self.path) as drafts:
            self.kind.write(drafts, f"model-{save.step}", weights)
        earlier, self.step = self.step, save.step
        self.record(save)
        if earlier != self._first_step:
            self._remove(f"model-{earlier}")

    def record(self, save: Save) -> None:
        """Makes the folder agree with the history, to which the last step's `save` is added."""
        history, last = self.history, f"model-{self.step}"
        history.saves = [*(each for each in history.saves if each.step < save.step), save]
        loss, beaten = save.held_out_loss, None
        if loss is not None and (not history.best or loss < history.best.held_out_loss):
            beaten, history.best = history.best, Best(save.step, loss, last)
        if (best := history.best) and best.step != self.step and best.label.startswith("model"):
            history.best = Best(best.step, best.held_out_loss, f"best-{best.step}")
            with drafting(self.path) as drafts:
                for file in self._files(best.label):
                    shutil.copyfile(file, drafts / file.name.replace("model", "best", 1))
        history.write(self.path)
        self.kind.serve(self.path, history.best.label if history.best else last, self.step)
        if beaten and beaten.label.startswith("best"):
            self._remove(beaten.label)
        for file in self.path.glob("optimizer-[0-9]*.safetensors"):
            if file.name != _optimiser_file(self.step):
                file.unlink()

    def _remove(self, label: str) -> None:
        for file in reversed(self._files(label)):
            file.unlink()

    def _files(self, label: str) -> list[Path]:
        return sorted(file for file in self.path.iterdir() if step_of(file.name) == label)


def _optimiser_file(step: int) -> str:
    return f"optimizer-{step}.safetensors"
