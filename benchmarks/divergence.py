"""The mean KL divergence of a contender's next-token distribution from float32's."""

import hashlib
import json
import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contenders import PeerProcess
from benchmarks.launcher import BUILD
from benchmarks.peers.work import WINDOW
from gpt2run.backend.reference import final_hidden
from gpt2run.backend.scores import log_softmax
from gpt2run.host import machine
from gpt2run.models.formats.checkpoint import open_checkpoint
from gpt2run.models.shape import Floats
from gpt2run.runner.catalogue import Catalogue
from gpt2run.settings import Settings
from gpt2run.text.tokenizer import Tokenizer

POSITIONS = 2048
CACHE = BUILD / "kl"


def our_logits(backend: Any, token_ids: list[int]) -> Floats:
    chunk = backend.prefill_chunk
    starts = range(0, len(token_ids), chunk)
    return np.concatenate([backend.logits(token_ids[at : at + chunk], 0, at) for at in starts])


class Divergence:
    """Over a text's first 2,048 tokens, in full windows, from the NumPy forward pass."""

    def __init__(self, model: Path, tokenizer: Tokenizer, text: Path) -> None:
        self._model = model
        ids = tokenizer.encode(text.read_text(encoding="utf-8"))
        if len(ids) < POSITIONS:
            raise ValueError(f"{text} has {len(ids)} tokens, and the KL needs {POSITIONS}")
        self._windows = [ids[start : start + WINDOW] for start in range(0, POSITIONS, WINDOW)]

    def of_ours(self, settings: Settings) -> float:
        catalogue = Catalogue(settings)
        backend = catalogue.open(catalogue.fetch(catalogue.default).card.name)
        try:
            return self._mean(lambda token_ids: our_logits(backend, token_ids))
        finally:
            backend.close()

    def of_peer(self, process: PeerProcess) -> float:
        """Kept on disk, under everything that it depends on."""
        facts = [process.peer.name, process.version, repr(process.setup), machine.cpu_name()]
        key = json.dumps([*facts, self._model.name, self._windows])
        file = CACHE / hashlib.sha256(key.encode()).hexdigest()
        if not file.exists():
            kl = self._mean(process.logits)
            CACHE.mkdir(parents=True, exist_ok=True)
            file.write_text(repr(kl))
        return float(file.read_text())

    @cached_property
    def _exact(self) -> list[Floats]:
        """Log-probabilities: [positions, n_vocab] for each window."""
        with tempfile.TemporaryDirectory() as scratch:
            checkpoint = open_checkpoint(self._model, Path(scratch))
            table = checkpoint.read(checkpoint.shape.output_table)
            hidden = final_hidden(checkpoint, np.array(self._windows))
        return [log_softmax(window @ table.T) for window in hidden]

    def _mean(self, logits: Callable[[list[int]], Floats]) -> float:
        total = 0.0
        for token_ids, exact in zip(self._windows, self._exact, strict=True):
            gap = exact - log_softmax(logits(token_ids))
            total += (np.exp(exact) * gap).sum(dtype=np.float64)
        return float(total / POSITIONS)
