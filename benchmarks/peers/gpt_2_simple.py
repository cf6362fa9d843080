"""gpt-2-simple, through `generate`, as gpt-2-cloud-run calls it."""

import json
import os
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.peers.work import Work


def convert(source: Path, folder: Path) -> None:
    from gpt2run.models.formats.checkpoint import open_checkpoint
    from tests.support.models import write_run

    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = open_checkpoint(source, Path(scratch))
        weights = {name: checkpoint.read(name) for name in checkpoint.shape.tensors()}
    write_run(folder, checkpoint.shape, weights)
    shutil.copyfile(source / "vocab.json", folder / "encoder.json")
    shutil.copyfile(source / "merges.txt", folder / "vocab.bpe")


class Model:
    def __init__(self, folder: Path, threads: int) -> None:
        import gpt_2_simple

        self.version = f"{version('gpt-2-simple')} on TensorFlow {version('tensorflow')}"
        self._gpt2, self._folder = gpt_2_simple, folder
        self._run = {"checkpoint_dir": os.fspath(folder.parent), "run_name": folder.name}
        self._session = gpt_2_simple.start_tf_sess(threads=threads)
        gpt_2_simple.load_gpt2(self._session, **self._run)

    def generate(self, work: Work) -> list[int]:
        [prompt], [prompt_ids] = work.prompts, work.prompt_ids
        session = _Recording(self._session)
        self._gpt2.generate(
            session,
            prefix=prompt,
            length=work.new_tokens,
            temperature=work.temperature,
            top_k=work.top_k,
            return_as_list=True,
            **self._run,
        )
        # What it fetches is the prompt without its first token, then the new tokens.
        return [len(row) - (len(prompt_ids) - 1) for row in session.result]

    def logits(self, token_ids: list[int]) -> np.ndarray:
        import tensorflow as tf
        from gpt_2_simple.src import model

        hparams = model.default_hparams()
        hparams.override_from_dict(json.loads((self._folder / "hparams.json").read_text()))
        output = model.model(hparams, tf.constant([token_ids]), reuse=True)
        return self._session.run(output["logits"])[0]


class _Recording:
    """A session that keeps its last result, since `generate` returns text and no token count."""

    def __init__(self, session: Any) -> None:
        self._session = session

    def run(self, *arguments: Any, **options: Any) -> Any:
        self.result = self._session.run(*arguments, **options)
        return self.result
