"""Runs gpt-2-simple's own training loop, from any source, with progress and resuming."""

import contextlib
import io
import logging
import math
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpt2run.console.progress import Advance, progress
from gpt2run.console.wording import counted
from gpt2run.errors import UserError
from gpt2run.host.folders import scratch_folder
from gpt2run.host.tensorflow_import import tf
from gpt2run.models.bundle.reader import Bundle
from gpt2run.models.bundle.tensors import as_checkpoint
from gpt2run.models.filenames import VOCABULARY, step_of
from gpt2run.models.formats.checkpoint import open_checkpoint
from gpt2run.models.formats.stored import Checkpoint
from gpt2run.models.reading import read_model
from gpt2run.models.sources import resolve
from gpt2run.text.tokenizer import Tokenizer
from gpt2run.training import base
from gpt2run.training.corpus import Corpus
from gpt2run.training.interruptions import save_on_signals, writing_to

log = logging.getLogger(__name__)

FEWEST_TOKENS = 16
_BEFORE_THE_FIRST_SAVE = ("hparams.json", "encoder.json", "vocab.bpe", VOCABULARY, "events.", ".")


@dataclass(frozen=True)
class Training:
    steps: int  # in all, those of earlier runs included
    learning_rate: float
    batch_size: int
    accumulate: int
    window: int
    save_every: int


def finetune(corpus: Corpus, source: str, out: Path, training: Training, cache_dir: Path) -> int:
    """Returns the step that `out` holds afterwards. If it holds one already, `source` is unused."""
    out = out.absolute()
    resuming = _holds_run(out)
    with scratch_folder(cache_dir) as work:
        start = str(out) if resuming else source
        with scratch_folder(cache_dir) as scratch:
            model = read_model(resolve.fetch(start, scratch), scratch)
            checkpoint = base.as_run(_as_checkpoint(model))
            base.require_trainable(checkpoint)
            done = _steps_done(checkpoint) if resuming else 0
            if done >= training.steps:
                log.info("%s is at step %d already; raise --steps to go on", out, done)
                return done
            token_ids = corpus.token_ids(Tokenizer(checkpoint.vocabulary), checkpoint.shape.n_vocab)
            if len(token_ids) < FEWEST_TOKENS:
                raise UserError(
                    f"the text needs at least {FEWEST_TOKENS} tokens; got {len(token_ids)}"
                )
            with writing_to(cache_dir):
                base.write_description(checkpoint, work / "124M")
                if not resuming:
                    base.write_weights(checkpoint, work / "124M" / "model.ckpt")
            with writing_to(out):
                if resuming:
                    log.info("Resuming %s from step %d", out, done)
                    base.write_pointer(out / checkpoint.label)
                    (out / "counter").write_text(f"{done}\n")
                else:
                    base.write_description(checkpoint, out)
        window = min(training.window, checkpoint.shape.n_ctx, len(token_ids) // 2)
        # Short relative paths keep TensorFlow's globbing off the user's, and the pointer portable.
        (work / "run").symlink_to(out)
        with contextlib.chdir(work), writing_to(out):
            _train(token_ids, training, training.steps - done, window)
        return _steps_done(open_checkpoint(out, work / "result"))


def _train(token_ids: list[int], training: Training, steps: int, window: int) -> None:
    try:
        from gpt_2_simple import gpt_2
    except ModuleNotFoundError:
        raise UserError("training needs gpt-2-simple, which the serving image leaves out") from None

    class Sampler(gpt_2.Sampler):  # type: ignore[misc]
        def sample(self, length: int) -> Any:
            """gpt-2-simple always asks for 1,024 tokens, which a small text or model lacks."""
            return super().sample(min(length, window))

    gpt_2.Sampler = Sampler
    gpt_2.load_dataset = lambda *_: [np.array(token_ids)]  # its own encoder knows no added tokens
    save_on_signals()
    label = f"Training for {counted(steps, 'step')} on {window} tokens at a time"
    with (
        progress(label, steps) as advance,
        contextlib.redirect_stdout(_Reports(advance)),
        tf.Graph().as_default(),
        gpt_2.start_tf_sess() as session,
    ):
        gpt_2.finetune(
            session,
            dataset=None,
            steps=steps,
            model_dir=".",
            model_name="124M",  # only a folder's name; any other brings advice on large models
            checkpoint_dir=".",
            run_name="run",
            learning_rate=training.learning_rate,
            batch_size=training.batch_size,
            accumulate_gradients=training.accumulate,
            save_every=training.save_every,
            sample_every=sys.maxsize,
            sample_length=1,
        )


class _Reports(io.StringIO):
    """Stands in for standard output, and turns gpt-2-simple's lines into progress."""

    def __init__(self, advance: Advance) -> None:
        super().__init__()
        self._advance = advance

    def write(self, text: str) -> int:
        if step := re.match(r"\[(\d+) \|.*loss=(\S+) avg=(\S+)", text):
            if not math.isfinite(float(step[2])):
                raise UserError(f"training diverged at step {step[1]}; lower --learning-rate")
            log.info("Step %s: loss %s, average %s", *step.groups())
            self._advance(1)
        return len(text)


def _holds_run(out: Path) -> bool:
    if out.is_file():
        raise UserError(f"{out} is a file. Name a new folder, or a run to resume.")
    names = sorted(file.name for file in out.iterdir()) if out.exists() else []
    if any(re.fullmatch(r"model-\d+", step_of(name) or "") for name in names):
        return True
    # A first save that filled the disk leaves TensorFlow's temporary files.
    names = [name for name in names if not re.match(r"model-\d+.*(_temp|\.tempstate)", name)]
    if others := [name for name in names if not name.startswith(_BEFORE_THE_FIRST_SAVE)]:
        raise UserError(f"{out} holds {others[0]} and no run to resume. Name a new folder.")
    return False


def _steps_done(checkpoint: Checkpoint) -> int:
    number = checkpoint.label.rpartition("-")[2]
    return int(number) if number.isdecimal() else 0


def _as_checkpoint(model: Checkpoint | Bundle) -> Checkpoint:
    if not isinstance(model, Bundle):
        return model
    if model.precision != "float32":
        log.warning("starting from %s weights; the original checkpoint is better", model.precision)
    return as_checkpoint(model)
