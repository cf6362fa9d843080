"""The portable path: float16 under XLA on a GPU, and float32 anywhere.

XLA compiles a program for each shape, so under it every step is padded to one of a few buckets.
Without it shapes are exact and there is nothing to compile, which suits a CPU.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2run.backend.base import SessionBackend
from gpt2run.backend.batch import COLUMNS, Batch, pack
from gpt2run.backend.portable import sampling
from gpt2run.backend.portable.graph import Grid, Variables
from gpt2run.backend.prefill import prefill_chunk
from gpt2run.engine.types import Draw, Span
from gpt2run.errors import UserError
from gpt2run.host.tensorflow_import import Tensor, tf
from gpt2run.models.bundle.reader import Bundle
from gpt2run.models.bundle.tensors import read_tensor
from gpt2run.models.shape import Floats

OUT_OF_GPU_MEMORY = (
    "the GPU ran out of memory: lower --max-batch, or if the card has room raise --gpu-memory"
)


@dataclass(frozen=True)
class Placement:
    gpu: bool = False
    xla: bool = False
    threads: int = 0
    gpu_memory: int | None = None


class PortableBackend(SessionBackend):
    def __init__(self, bundle: Bundle, slots: int, dtype: str, placement: Placement) -> None:
        shape, self._xla = bundle.shape, placement.xla
        super().__init__(bundle, prefill_chunk(gpu=placement.gpu))
        self._sequences = _buckets(1, slots)
        self._lengths = _buckets(min(16, self.prefill_chunk), self.prefill_chunk, factor=8)
        self._columns = _buckets(min(256, shape.n_ctx), shape.n_ctx)
        self._logit_rows = sorted({*self._sequences, *self._lengths})
        self._depths = _buckets(min(64, shape.n_vocab), shape.n_vocab, factor=shape.n_vocab)

        with (
            tf.Graph().as_default() as graph,
            graph.device("/GPU:0" if placement.gpu else "/CPU:0"),
        ):
            self.model, values = _declare(bundle, slots, dtype)
            feeds, tokens, logits = self._build()
        graph.finalize()
        self.session = tf.compat.v1.Session(graph=graph, config=_config(placement))
        try:
            for name, variable in self.model.weights.items():
                array = np.asarray(read_tensor(bundle, name), variable.dtype.as_numpy_dtype)
                self.session.run(variable.initializer, {values[name]: array})
            self.session.run([each.initializer for pair in self.model.cache for each in pair])
        except tf.errors.ResourceExhaustedError:
            raise UserError(OUT_OF_GPU_MEMORY) from None
        self._tokens = self._callable(feeds, [tokens])
        self._tokens_and_logits = self._callable(feeds, [tokens, logits])

    def _build(self) -> tuple[list[Tensor], Tensor, Tensor]:
        def feed(dtype: Any, *dimensions: int | None) -> Tensor:
            return tf.compat.v1.placeholder(dtype, dimensions)

        def compiled(function: Callable[..., Tensor]) -> Any:
            return (
                tf.function(function, jit_compile=True, autograph=False) if self._xla else function
            )

        grid = Grid(feed(tf.int32, None, None), feed(tf.int32, None, 3), feed(tf.int32, None))
        logit_rows, ranks = feed(tf.int32, None), feed(tf.float32, None)
        draws, adjustments = feed(tf.float32, None, 5), feed(tf.float32, None, 4)
        self.hidden = compiled(self.model.hidden)
        logits = compiled(self.model.logits)(tf.gather(self.hidden(grid), logit_rows))
        tokens = compiled(sampling.sample)(sampling.adjust(logits, adjustments), draws, ranks)
        return [*grid, logit_rows, draws, adjustments, ranks], tokens, logits

    def run(self, batch: Batch, with_logits: bool) -> tuple[list[int], "Floats | None"]:
        """One run advances every sequence that is generating, and one each prompt's chunk."""
        ids, all_spans, all_rows, given, all_adjustments = (
            np.asarray(table).reshape(-1, columns) if columns > 1 else np.asarray(table)
            for table, columns in zip(batch, COLUMNS, strict=True)
        )
        # Every logit row gets a draw here; those that had none are greedy and then dropped.
        drawn = given[:, 0].astype(int)
        draws = np.tile(np.array(Draw(temperature=0)[:5], np.float32), (len(all_rows), 1))
        draws[drawn] = np.minimum(given[:, 1:], np.finfo(np.float32).max)
        adjusted = drawn[all_adjustments[:, 0].astype(int)]
        tokens = np.zeros(len(all_rows), int)
        logits = np.empty((len(tokens), self.n_vocab), np.float32) if with_logits else None

        for spans, rows in _groups(all_spans):
            logit_rows = np.flatnonzero(np.isin(all_rows, rows))
            own = np.isin(adjusted, logit_rows)
            adjustments = all_adjustments[own].astype(np.float32)
            adjustments[:, 0] = np.searchsorted(logit_rows, adjusted[own])
            grid = self.grid(ids[rows].reshape(len(spans), -1), spans)
            count = self._rows(self._logit_rows, max(1, len(logit_rows)))
            feeds = (
                *grid,
                _pad(np.searchsorted(rows, all_rows[logit_rows]).astype(np.int32), count),
                _pad(draws[logit_rows], count),
                adjustments,
                np.arange(self._depth(draws[logit_rows]), dtype=np.float32),
            )
            try:
                results = (self._tokens_and_logits if with_logits else self._tokens)(*feeds)
            except tf.errors.ResourceExhaustedError:
                raise UserError(OUT_OF_GPU_MEMORY) from None
            tokens[logit_rows] = results[0][: len(logit_rows)]
            if logits is not None:
                logits[logit_rows] = results[1][: len(logit_rows)]
        return tokens[drawn].tolist(), logits

    def release(self, slot: int, keep_tokens: int = 0) -> None:
        """TensorFlow owns this KV cache, so all of it counts against the weights cache instead."""

    def close(self) -> None:
        self.session.close()
        super().close()

    def _callable(self, feeds: list[Tensor], fetches: list[Tensor]) -> Any:
        """`Session.run` for fixed feeds and fetches, without its Python overhead."""
        from tensorflow.core.protobuf.config_pb2 import CallableOptions

        options = CallableOptions(feed=[t.name for t in feeds], fetch=[t.name for t in fetches])
        # The public `make_callable` falls back to `run` as soon as anything is fed.
        return self.session._make_callable_from_options(options)

    def grid(self, tokens: NDArray[np.int32], spans: NDArray[np.int32]) -> Grid:
        sequences, length = tokens.shape
        reach = int((spans[:, 1] + spans[:, 2]).max())
        if length == 1:
            sequences = self._rows(self._sequences, sequences)
            reach = self._bucket(self._columns, reach)
        else:
            length = self._rows(self._lengths, length)
            reach = self._bucket([self.n_ctx], reach)
        columns = np.arange(reach, dtype=np.int32)
        return Grid(_pad(tokens, sequences, length), _pad(spans, sequences), columns)

    def warm_up(self) -> None:
        """Under XLA, this compiles every program that a request can need."""
        super().warm_up()
        self.logits([0])
        if not self._xla:
            return
        for count, reach in itertools.product(self._sequences, self._columns):
            self.step([Span(slot, reach - 1, [0]) for slot in range(count)])
        for count, depth in itertools.product(self._logit_rows, self._depths):
            draws = (Draw(top_p=1.0 if depth < self.n_vocab else 0.5),)
            if count in self._sequences:
                self.run(pack([Span(slot, 0, [0], draws) for slot in range(count)]), False)
            if count in self._lengths:
                span = Span(0, 0, [0] * count, draws, next_ids=(0,) * (count - 1))
                self.run(pack([span]), False)

    def _depth(self, draws: Floats) -> int:
        """How many of the largest logits these draws' filters need in order."""
        temperature, top_k, top_p = draws[:, :3].T
        limited = (top_k > 0) & (top_k < self.n_vocab)
        depths = np.where(limited, top_k, np.where(top_p < 1, self.n_vocab, 1))
        return self._bucket(self._depths, int(depths[temperature > 0].max(initial=1)))

    def _rows(self, buckets: Sequence[int], size: int) -> int:
        """Without XLA, a product takes twice as long for 2 to 7 rows as for 8."""
        return 8 if 1 < size < 8 and not self._xla else self._bucket(buckets, size)

    def _bucket(self, buckets: Sequence[int], size: int) -> int:
        return next(bucket for bucket in buckets if bucket >= size) if self._xla else size


def _declare(bundle: Bundle, slots: int, dtype: str) -> tuple[Variables, dict[str, Tensor]]:
    """The variables, and the placeholder that each weight is filled from."""
    shape = bundle.shape
    values = {
        name: tf.compat.v1.placeholder(dtype if len(dimensions) == 2 else tf.float32, dimensions)
        for name, dimensions in bundle.tensors.items()
    }

    def cache() -> Tensor:  # not cleared, so that its pages cost nothing until they are written
        rows = slots * shape.n_head * shape.n_ctx + 1
        empty = tf.raw_ops.Empty(shape=[rows, shape.head_size], dtype=dtype, init=False)
        return tf.Variable(empty, trainable=False)

    weights = {name: tf.Variable(value, trainable=False) for name, value in values.items()}
    return Variables(shape, weights, [(cache(), cache()) for _ in range(shape.n_layer)]), values


def _config(placement: Placement) -> Any:
    config = tf.compat.v1.ConfigProto(
        device_count={"GPU": int(placement.gpu)},
        intra_op_parallelism_threads=placement.threads,
        allow_soft_placement=placement.gpu,  # for the few ops on shapes that have no GPU kernel
    )
    # Rewriting the graph takes longer than a cold start can spare, and finds nothing to do.
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    config.inter_op_parallelism_threads = -1  # ops run on the calling thread
    config.gpu_options.allow_growth = True
    if placement.gpu and placement.gpu_memory:
        config.gpu_options.visible_device_list = "0"
        device = config.gpu_options.experimental.virtual_devices.add()
        device.memory_limit_mb.append(placement.gpu_memory // 2**20)
    return config


def _groups(spans: NDArray[np.int32]) -> Iterator[tuple[NDArray[np.int32], NDArray[np.int64]]]:
    """All spans of one token together, then each longer one, with their rows in the batch."""
    counts = spans[:, 2]
    firsts = np.cumsum(counts) - counts
    if (counts == 1).any():
        yield spans[counts == 1], firsts[counts == 1]
    for i in np.flatnonzero(counts > 1):
        yield spans[i : i + 1], firsts[i] + np.arange(counts[i])


def _buckets(least: int, most: int, factor: int = 4) -> list[int]:
    return [least, *_buckets(least * factor, most, factor)] if least < most else [most]


def _pad(array: NDArray[Any], *sizes: int) -> NDArray[Any]:
    padded = np.zeros((*sizes, *array.shape[len(sizes) :]), array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded
