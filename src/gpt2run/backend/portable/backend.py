"""The portable path: float16 under XLA on a GPU, and float32 anywhere.

XLA compiles a program for each shape, so under it every step is padded to one of a few buckets.
Without it shapes are exact and there is nothing to compile, which suits a CPU.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpt2run.backend.base import Result, SessionBackend
from gpt2run.backend.portable import gpu, sampling
from gpt2run.backend.portable.graph import Grid, Variables
from gpt2run.engine.types import Draw, Span, mask_bytes
from gpt2run.errors import UserError
from gpt2run.host.tensorflow_import import Tensor, session_config, tf
from gpt2run.models.bundle.reader import Bundle
from gpt2run.models.bundle.tensors import read_tensor
from gpt2run.models.shape import Floats, Shape
from gpt2run.sampling import Sampling

DRAW_COLUMNS = len(Sampling().filters) + 1  # The last is the uniform number.
OUT_OF_GPU_MEMORY = (
    "the GPU ran out of memory: lower --max-batch, or if the card has room raise --gpu-memory"
)


@dataclass(frozen=True)
class Placement:
    gpu_bytes: int = 0  # the limit on the card, or 0 for the CPU
    xla: bool = False
    threads: int = 0


class Buckets(NamedTuple):
    """The sizes that a step is padded to under XLA. Each adds programs to the start."""

    sequences: list[int]
    columns: list[int]  # the cached positions that attention reads
    logit_rows: list[int]
    depths: list[int]  # the largest logits that the sampler puts in order
    prefill_chunk: int

    @classmethod
    def of(cls, shape: Shape, n_ctx: int, slots: int, chunk: int) -> "Buckets":
        """Up to four rows cost a card what one does, since reading the weights takes the time."""
        sequences = _growing(4, slots, 8)
        return cls(
            sequences,
            _growing(256, n_ctx, 4),
            sorted({*sequences, max(chunk, slots)}),
            _growing(sampling.QUICK_DEPTH, shape.n_vocab, shape.n_vocab),
            chunk,
        )

    def grids(self) -> list[tuple[int, int, int]]:
        """The sequences, length and columns of each program for the layers."""
        shapes = [(count, 1) for count in self.sequences] + [(1, self.prefill_chunk)]
        return [(*each, columns) for each in shapes for columns in self.columns]


class PortableBackend(SessionBackend):
    def __init__(
        self, bundle: Bundle, slots: int, dtype: str, placement: Placement, n_ctx: int | None = None
    ) -> None:
        super().__init__(bundle, n_ctx)
        if placement.gpu_bytes:
            gpu.configure(placement.gpu_bytes)
        self._xla = placement.xla
        self._buckets = Buckets.of(bundle.shape, self.n_ctx, slots, self.prefill_chunk)
        with (
            tf.Graph().as_default() as graph,
            graph.device("/GPU:0" if placement.gpu_bytes else "/CPU:0"),
        ):
            self.model, values = _declare(bundle, self.n_ctx, slots, dtype)
            feeds, tokens, logits = self._build()
        graph.finalize()
        self.session = tf.compat.v1.Session(graph=graph, config=_session_config(placement))
        with _explained():
            for name, variable in self.model.weights.items():
                array = np.asarray(read_tensor(bundle, name), variable.dtype.as_numpy_dtype)
                self.session.run(variable.initializer, {values[name]: array})
            self.session.run([each.initializer for pair in self.model.cache for each in pair])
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
        logit_rows, drawn, ranks = (
            feed(tf.int32, None),
            feed(tf.int32, None),
            feed(tf.float32, None),
        )
        draws, adjustments = feed(tf.float32, None, DRAW_COLUMNS), feed(tf.float32, None, 4)
        hidden = compiled(self.model.hidden)(grid)
        logits = compiled(self.model.logits)(tf.gather(hidden, logit_rows))
        adjusted = sampling.adjust(tf.gather(logits, drawn), adjustments)
        masked, allowed = feed(tf.int32, None, 1), feed(tf.bool, None, self.n_vocab)
        adjusted = tf.tensor_scatter_nd_add(adjusted, masked, tf.where(allowed, 0.0, -np.inf))
        if (drawable := self.bundle.shape.drawable) < self.n_vocab:
            adjusted = tf.where(tf.range(self.n_vocab) < drawable, adjusted, -np.inf)
        adjusted.set_shape([None, self.n_vocab])
        tokens = compiled(sampling.sample)(adjusted, draws, ranks)
        return (
            [*grid, logit_rows, drawn, draws, adjustments, masked, allowed, ranks],
            tokens,
            logits,
        )

    def run(self, spans: list[Span]) -> list[Result]:
        """One run advances every sequence that is generating, and one each longer span."""
        generating = [span for span in spans if len(span.token_ids) == 1]
        groups = [generating, *([span] for span in spans if len(span.token_ids) > 1)]
        results: dict[int, Result] = {}
        for group in filter(None, groups):
            results |= zip((span.slot for span in group), self._run_together(group), strict=True)
        return [results[span.slot] for span in spans]

    def _run_together(self, spans: list[Span]) -> list[Result]:
        """These spans all have one length."""
        length, buckets = len(spans[0].token_ids), self._buckets
        rows: list[int] = []  # These rows of the grid need logits,
        drawn: list[int] = []  # and these among them are drawn from.
        for number, span in enumerate(spans):
            rows += range(number * length, number * length + len(span.next_ids))
            drawn += range(len(rows), len(rows) + len(span.draws))
            rows += range((number + 1) * length - len(span.draws), (number + 1) * length)
        draws = [draw for span in spans for draw in span.draws]
        filters = np.array([(*each.sampling.filters, each.uniform) for each in draws], np.float32)
        filters = filters.reshape(-1, DRAW_COLUMNS)
        adjustments = [
            np.insert(np.reshape(draw.adjustments, (-1, 3)), 0, number, axis=1)
            for number, draw in enumerate(draws)
            if draw.adjustments
        ]
        masks = {number: draw.mask for number, draw in enumerate(draws) if draw.mask}
        bits = np.frombuffer(b"".join(masks.values()), np.uint8)
        draw_count = self._bucket(buckets.logit_rows, max(1, len(draws)))
        feeds = (
            *self._grid(
                np.array([span.token_ids for span in spans], np.int32),
                np.array([(span.slot, span.start, length) for span in spans], np.int32),
            ),
            _pad(np.array(rows, np.int32), self._rows(buckets.logit_rows, max(1, len(rows)))),
            _pad(np.array(drawn, np.int32), draw_count),
            _pad(filters, draw_count),  # the padding is greedy, and then dropped
            np.concatenate([np.empty((0, 4)), *adjustments]).astype(np.float32),
            np.array(list(masks), np.int32).reshape(-1, 1),
            np.unpackbits(bits.reshape(-1, mask_bytes(self.n_vocab)), 1, self.n_vocab, "little")
            > 0,
            np.arange(self._depth(filters), dtype=np.float32),
        )
        with_logits = any(span.top_logprobs is not None for span in spans)
        with _explained():
            fetched = (self._tokens_and_logits if with_logits else self._tokens)(*feeds)
        tokens, results, first = iter(fetched[0].tolist()), [], 0
        for span in spans:
            end = first + len(span.next_ids) + len(span.draws)
            logits = None if span.top_logprobs is None else fetched[1][first:end]
            results.append(Result([next(tokens) for _ in span.draws], logits))
            first = end
        return results

    def release(self, slot: int, keep_tokens: int = 0) -> None:
        """TensorFlow owns this KV cache, so all of it counts against the weights cache instead."""

    def close(self) -> None:
        self.session.close()
        super().close()

    def warm_up(self) -> None:
        """Under XLA, this compiles every program that a request can need."""
        super().warm_up()
        self.logits([0])
        if not self._xla:
            return
        buckets = self._buckets
        for count, length, columns in buckets.grids():
            self.step([Span(slot, columns - length, [0] * length) for slot in range(count)])
        for count, depth in itertools.product(buckets.sequences, buckets.depths):
            draws = (Draw(Sampling(top_p=1.0 if depth < self.n_vocab else 0.5)),)
            self.step([Span(slot, 0, [0], draws) for slot in range(count)])
        self.logits([0] * self.prefill_chunk)

    def _callable(self, feeds: list[Tensor], fetches: list[Tensor]) -> Any:
        """`Session.run` for fixed feeds and fetches, without its Python overhead."""
        from tensorflow.core.protobuf.config_pb2 import CallableOptions

        options = CallableOptions(feed=[t.name for t in feeds], fetch=[t.name for t in fetches])
        # The public `make_callable` falls back to `run` as soon as anything is fed.
        return self.session._make_callable_from_options(options)

    def _grid(self, tokens: NDArray[np.int32], spans: NDArray[np.int32]) -> Grid:
        sequences, length = tokens.shape
        if length == 1:
            sequences = self._rows(self._buckets.sequences, sequences)
        else:
            length = self._rows([self.prefill_chunk], length)
        reach = self._bucket(self._buckets.columns, int((spans[:, 1] + spans[:, 2]).max()))
        columns = np.arange(reach, dtype=np.int32)
        return Grid(_pad(tokens, sequences, length), _pad(spans, sequences), columns)

    def _depth(self, draws: Floats) -> int:
        """How many of the largest logits these draws' filters need in order."""
        temperature, top_k, top_p = draws[:, :3].T
        limited = (top_k > 0) & (top_k < self.n_vocab)
        depths = np.where(limited, top_k, np.where(top_p < 1, self.n_vocab, 1))
        return self._bucket(self._buckets.depths, int(depths[temperature > 0].max(initial=1)))

    def _rows(self, buckets: list[int], size: int) -> int:
        """Without XLA, a product takes twice as long for 2 to 7 rows as for 8."""
        return 8 if 1 < size < 8 and not self._xla else self._bucket(buckets, size)

    def _bucket(self, buckets: list[int], size: int) -> int:
        return next(bucket for bucket in buckets if bucket >= size) if self._xla else size


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except tf.errors.ResourceExhaustedError:
        raise UserError(OUT_OF_GPU_MEMORY) from None


def _declare(
    bundle: Bundle, n_ctx: int, slots: int, dtype: str
) -> tuple[Variables, dict[str, Tensor]]:
    """The variables, and the placeholder that each weight is filled from."""
    values = {
        name: tf.compat.v1.placeholder(dtype if len(dimensions) == 2 else tf.float32, dimensions)
        for name, dimensions in bundle.tensors.items()
    }
    return Variables.of(bundle.shape, n_ctx, values, slots, dtype), values


def _session_config(placement: Placement) -> Any:
    config = session_config(placement.threads, on_gpu=bool(placement.gpu_bytes))
    if placement.gpu_bytes:  # the same device as `gpu.configure` made
        config.gpu_options.visible_device_list = "0"
        device = config.gpu_options.experimental.virtual_devices.add()
        device.memory_limit_mb.append(placement.gpu_bytes // 2**20)
    return config


def _growing(least: int, most: int, factor: int) -> list[int]:
    return [least, *_growing(least * factor, most, factor)] if least < most else [most]


def _pad(array: NDArray[Any], *sizes: int) -> NDArray[Any]:
    padded = np.zeros((*sizes, *array.shape[len(sizes) :]), array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded
