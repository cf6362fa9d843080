"""Real backends, opened as the runner opens them."""

from contextlib import contextmanager

import numpy as np
import pytest

from gpt2run.backend.native.backend import load_kernels
from gpt2run.backend.native.build import NativeUnavailable
from gpt2run.runner.load import load
from gpt2run.settings import load_settings

KERNELS = ["reference", "avx2", "avx512-vnni"]
PATHS = {name: {"precision": "int8", "kernels": name} for name in KERNELS} | {
    "float32": {"precision": "float32"},
    "float32-xla": {"precision": "float32", "xla": True},
    "float16-xla": {"precision": "float16", "xla": True},
}


@contextmanager
def backend_for(model, path="auto", max_batch=4, **more):
    settings = load_settings(model=str(model), max_batch=max_batch, **PATHS.get(path, {}), **more)
    if path in KERNELS[1:]:
        try:
            load_kernels(settings.cache_dir, path)
        except NativeUnavailable as reason:
            if "cannot run" not in str(reason):
                raise
            pytest.skip(str(reason))
    backend = load(settings).take_first()
    try:
        yield backend
    finally:
        backend.close()


def all_logits(backend, token_ids, chunk=None, slot=0):
    chunk = chunk or backend.prefill_chunk
    starts = range(0, len(token_ids), chunk)
    return np.concatenate([backend.logits(token_ids[at : at + chunk], slot, at) for at in starts])
