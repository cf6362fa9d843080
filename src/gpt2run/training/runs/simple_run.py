"""A run in gpt-2-simple's own form, which holds every weight."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path

import msgspec

from gpt2run.errors import UserError
from gpt2run.host.tensorflow_import import tf
from gpt2run.models.filenames import VOCABULARY
from gpt2run.models.formats.checkpoint import open_checkpoint
from gpt2run.models.formats.stored import Checkpoint
from gpt2run.models.formats.tf_checkpoint import read_pointer
from gpt2run.models.shape import Floats, Shape
from gpt2run.text.vocabulary import END_OF_TEXT, Vocabulary
from gpt2run.training.runs.files import put


class SimpleRun:
    def __init__(self, checkpoint: Checkpoint, scratch: Path) -> None:
        _require_trainable(checkpoint)
        self.checkpoint, self._scratch = _as_run(checkpoint), scratch

    @classmethod
    def at_step(cls, run: Path, label: str, scratch: Path) -> "SimpleRun":
        return cls(open_checkpoint(run / f"{label}.index", scratch), scratch)

    def describe(self, drafts: Path) -> None:
        shape, vocabulary = self.checkpoint.shape, self.checkpoint.vocabulary
        sizes = hparams(shape)
        if vocabulary.tokens[shape.end_id] != END_OF_TEXT:
            sizes["eos_token_id"] = shape.end_id
        (drafts / "hparams.json").write_text(json.dumps(sizes))
        write_merges(vocabulary, drafts / "encoder.json", drafts / "vocab.bpe")
        if not vocabulary.is_plain:
            (drafts / VOCABULARY).write_bytes(msgspec.json.encode(vocabulary))

    def write(self, drafts: Path, label: str, weights: Mapping[str, Floats]) -> None:
        values = [each[None] if name.endswith("/w") else each for name, each in weights.items()]
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            feeds = [tf.compat.v1.placeholder(tf.float32) for _ in weights]
            save = tf.raw_ops.SaveV2(
                prefix=str(drafts / label),
                tensor_names=[f"model/{name}" for name in weights],
                shape_and_slices=[""] * len(weights),
                tensors=feeds,
            )
            session.run(save, dict(zip(feeds, values, strict=True)))

    def read(self, run: Path, label: str) -> Mapping[str, Floats]:
        step = open_checkpoint(run / f"{label}.index", self._scratch)
        return {name: step.read(name) for name in step.shape.tensors()}

    def serve(self, run: Path, label: str, last: int) -> None:
        put(run / "checkpoint", f"model_checkpoint_path: {json.dumps(label)}\n".encode())
        put(run / "counter", f"{last}\n".encode())


def last_step(run: Path, has_best: bool) -> int | None:
    """As the run's own files say. gpt-2-simple leaves higher steps behind when it starts afresh."""
    with contextlib.suppress(OSError, ValueError):
        said = (run / "counter").read_text() if has_best else read_pointer(run) or ""
        return int(said.removeprefix("model-"))
    return None


def _require_trainable(checkpoint: Checkpoint) -> None:
    shape = checkpoint.shape
    for differs, feature in (
        (shape.is_llama, "Llama's architecture"),
        (not shape.tied, "an untied output layer"),
        (shape.n_inner != 4 * shape.n_embd, "an inner layer that is not four times its width"),
        (abs(shape.epsilon - 1e-5) > 1e-9, "a layer norm epsilon other than 1e-5"),
    ):
        if differs:
            raise UserError(
                f"gpt-2-simple cannot train this model, which has {feature}; leave --full out"
            )


def _as_run(checkpoint: Checkpoint) -> Checkpoint:
    """gpt-2-simple spells the end marker out and adds no ids to a text, so the run does too."""
    vocabulary = checkpoint.vocabulary
    if pipeline := vocabulary.pipeline:
        kept = [token for token in pipeline["added_tokens"] if token["content"] != END_OF_TEXT]
        pipeline = pipeline | {"added_tokens": kept}
    vocabulary = msgspec.structs.replace(
        vocabulary,
        added=[token for token in vocabulary.added if token.text != END_OF_TEXT],
        pipeline=pipeline,
        leading_ids=[],
        trailing_ids=[],
    )
    return dataclasses.replace(checkpoint, vocabulary=vocabulary)


def hparams(shape: Shape) -> dict[str, int]:
    return {n: getattr(shape, n) for n in ("n_vocab", "n_ctx", "n_embd", "n_head", "n_layer")}


def write_merges(vocabulary: Vocabulary, ids_file: Path, merges_file: Path) -> None:
    ids = {token: id for id, token in enumerate(vocabulary.tokens) if token}
    ids_file.write_text(json.dumps(ids))
    merges = "".join(f"{left} {right}\n" for left, right in vocabulary.merges)
    merges_file.write_text(f"#version: 0.2\n{merges}", encoding="utf-8")
