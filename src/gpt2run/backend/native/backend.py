"""The native path: int8 on a CPU, as the custom ops in kernels/."""

import contextlib
import ctypes
import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpt2run.backend.base import SessionBackend, Tensor
from gpt2run.backend.batch import Batch
from gpt2run.backend.gpt2 import residual_stream
from gpt2run.backend.native.build import NativeUnavailable, build_ops, is_x86
from gpt2run.host.tensorflow_import import tf
from gpt2run.models.bundle.reader import Bundle
from gpt2run.models.memory import context_bytes
from gpt2run.models.shape import Floats

# Fastest first, each with the prompt tokens that a step takes. More would read a prompt sooner and
# hold other streams up for longer: the aim is at most five ordinary steps (docs/performance.md).
PREFILL_CHUNKS = {"avx512-vnni": 32, "avx2": 16, "reference": 16}

_opened: dict[str, tuple[Any, ctypes.CDLL]] = {}


@dataclass(frozen=True)
class Kernels:
    name: str
    ops: Any


def load_kernels(cache_dir: Path, wanted: str = "auto") -> Kernels:
    """Raises `NativeUnavailable`. `auto` takes no plain kernels: float32 is faster than they."""
    no_vectors = NativeUnavailable("there is no vector kernel for this CPU (it needs AVX2)")
    if wanted == "auto" and not is_x86():
        raise no_vectors
    try:
        ops, library = _open(build_ops(cache_dir))
    except NativeUnavailable:
        raise
    except Exception as error:  # whatever the reason, `auto` must get to serve float32
        reason = " ".join(str(error).split())
        raise NativeUnavailable(f"the kernels could not be loaded: {reason}") from None
    for name in list(PREFILL_CHUNKS)[:-1] if wanted == "auto" else [wanted]:
        if library.gpt2run_can_run(name.encode()):
            return Kernels(name, ops)
    raise no_vectors if wanted == "auto" else NativeUnavailable(f"this CPU cannot run {wanted}")


def _open(library: Path) -> tuple[Any, ctypes.CDLL]:
    """TensorFlow registers an op once in a process, whichever folder its library came from."""
    if library.name not in _opened:
        _opened[library.name] = tf.load_op_library(str(library)), ctypes.CDLL(str(library))
    return _opened[library.name]


class NativeBackend(SessionBackend):
    def __init__(self, bundle: Bundle, slots: int, kernels: Kernels, threads: int) -> None:
        self.prefill_chunk = PREFILL_CHUNKS[kernels.name]
        self._context_bytes = context_bytes(bundle.shape, "int8")
        self._cache = mmap.mmap(-1, slots * self._context_bytes, flags=mmap.MAP_PRIVATE)
        if hasattr(mmap, "MADV_NOHUGEPAGE"):  # one huge page would commit many heads' windows
            with contextlib.suppress(OSError):
                self._cache.madvise(mmap.MADV_NOHUGEPAGE)
        with tf.Graph().as_default() as graph:
            types = (tf.int32, tf.int32, tf.int32, tf.float64, tf.float64)
            feeds = Batch(*map(tf.compat.v1.placeholder, types))
            cache = np.frombuffer(self._cache, np.uint8).reshape(slots, bundle.shape.n_layer, -1)
            ops = _Native(bundle, feeds, cache, kernels, threads)
            picked = tf.gather(residual_stream(ops, bundle.shape.n_layer), feeds.logit_rows)
            logits = ops.linear(picked, "head", norm="head_norm")
            tokens = ops.sample(logits)
        config = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, intra_op_parallelism_threads=1)
        super().__init__(bundle, graph, config)
        self._tokens = self.callable(feeds, [tokens])
        self._tokens_and_logits = self.callable(feeds, [tokens, logits])

    def run(self, batch: Batch, with_logits: bool) -> tuple[list[int], Floats | None]:
        if not with_logits:
            return self._tokens(*batch)[0].tolist(), None
        tokens, logits = self._tokens_and_logits(*batch)
        return tokens.tolist(), logits[:, : self.n_vocab] + logits[:, self.n_vocab, None]

    def release(self, slot: int) -> None:
        self._cache.madvise(mmap.MADV_DONTNEED, slot * self._context_bytes, self._context_bytes)

    def close(self) -> None:
        super().close()
        self._cache.madvise(mmap.MADV_DONTNEED)


class _Native:
    """GPT-2's operations. Every row is padded to a multiple of 64 values."""

    def __init__(
        self, bundle: Bundle, feeds: Batch, cache: Any, kernels: Kernels, threads: int
    ) -> None:
        self._bundle, self._shape, self._feeds, self._cache = bundle, bundle.shape, feeds, cache
        self._ops = kernels.ops
        self._machine = {"kernels": kernels.name, "threads": threads}

    def embed(self) -> Tensor:
        return self._ops.gpt_embed(
            self._feeds.tokens,
            self._feeds.spans,
            file=self._bundle.file.fileno(),
            width=self._shape.n_embd,
            vocabulary=self._shape.n_vocab,
            n_ctx=self._shape.n_ctx,
            tokens_at=self._bundle.places["wte"].offset,
            positions_at=self._bundle.places["wpe"].offset,
        )

    def linear(
        self, x: Tensor, name: str, norm: str = "", gelu: bool = False, residual: Tensor = None
    ) -> Tensor:
        width_in, width_out = self._bundle.tensors[f"{name}/w"]
        return self._ops.gpt_linear(
            x,
            [] if residual is None else [residual],
            width_in=width_in,
            width_out=width_out,
            weights=self._address(f"{name}/w"),
            scale=self._address(f"{name}/w/scale"),
            bias=self._address(f"{name}/b"),
            gain=self._address(f"{norm}/g") if norm else 0,
            shift=self._address(f"{norm}/b") if norm else 0,
            epsilon=self._shape.epsilon,
            gelu=gelu,
            **self._machine,
        )

    def attend(self, qkv: Tensor, layer: int) -> Tensor:
        return self._ops.gpt_attend(
            qkv,
            self._feeds.spans,
            cache=self._cache[0, layer].ctypes.data,
            slot_stride=self._cache[0].size // 2,  # in float16 values
            slots=len(self._cache),
            heads=self._shape.n_head,
            head_size=self._shape.head_size,
            n_ctx=self._shape.n_ctx,
            **self._machine,
        )

    def sample(self, logits: Tensor) -> Tensor:
        draws, adjustments = self._feeds.draws, self._feeds.adjustments
        return self._ops.gpt_sample(
            logits, draws, adjustments, vocabulary=self._shape.n_vocab, **self._machine
        )

    def _address(self, name: str) -> int:
        return self._bundle.array(name).ctypes.data
