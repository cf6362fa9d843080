"""Turns a checkpoint into a bundle, and measures what int8 costs that very model."""

from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np

from gpt2run.backend.base import SessionBackend
from gpt2run.backend.reference import final_hidden, log_softmax
from gpt2run.engine.sampling import RandomStream
from gpt2run.engine.types import Sampling, Span
from gpt2run.models.bundle.layout import Precision
from gpt2run.models.bundle.reader import Bundle, BundleManifest
from gpt2run.models.bundle.writer import write_bundle, write_manifest
from gpt2run.models.formats.checkpoint import Checkpoint
from gpt2run.models.shape import Floats

CALIBRATION_TOKENS = 128
KL_SEQUENCES, KL_TOKENS = 8, 64

# Opens an int8 bundle with that many slots.
OpenNative = Callable[[Bundle, int], SessionBackend]


def convert(
    checkpoint: Checkpoint,
    folder: Path,
    precision: Precision,
    source: str,
    open_native: OpenNative | None,
) -> BundleManifest:
    """Without `open_native`, as on a CPU that has no kernels, the KL goes unmeasured."""
    shape, hidden = checkpoint.shape, None
    if precision != "float32":
        # Random tokens show the output layer's large channels as well as real text does.
        length = min(CALIBRATION_TOKENS, shape.n_ctx)
        token_ids = np.random.RandomState(0).randint(shape.n_vocab, size=(1, length))
        hidden = final_hidden(checkpoint, token_ids)[0]
    manifest = write_bundle(folder, checkpoint, precision, hidden, source)
    if precision == "int8" and open_native:
        backend = open_native(Bundle(folder), KL_SEQUENCES)
        try:
            manifest = msgspec.structs.replace(manifest, kl=_measure_kl(checkpoint, backend))
        finally:
            backend.close()
        write_manifest(folder, manifest)
    return manifest


def mean_kl(exact_logits: Floats, other_logits: Floats) -> float:
    """In nats a position."""
    exact = log_softmax(exact_logits)
    return float((np.exp(exact) * (exact - log_softmax(other_logits))).sum(axis=-1).mean())


def _measure_kl(checkpoint: Checkpoint, backend: SessionBackend) -> float:
    """On text that the model writes itself, which is the text that it will be serving."""
    streams = [RandomStream(Sampling(), sample) for sample in range(KL_SEQUENCES)]
    texts = [[backend.end_id] for _ in streams]
    for position in range(min(KL_TOKENS, backend.n_ctx) - 1):
        spans = [
            Span(slot, position, texts[slot][-1:], stream.draw(position))
            for slot, stream in enumerate(streams)
        ]
        for text, outcome in zip(texts, backend.step(spans), strict=True):
            assert outcome.token_id is not None
            text.append(outcome.token_id)
    hidden = final_hidden(checkpoint, np.array(texts))
    table = checkpoint.read(checkpoint.shape.output_table)
    kls = [mean_kl(h @ table.T, backend.logits(t)) for h, t in zip(hidden, texts, strict=True)]
    return round(float(np.nan_to_num(np.mean(kls), nan=1e9, posinf=1e9)), 6)
