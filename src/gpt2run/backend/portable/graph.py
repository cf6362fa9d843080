"""GPT-2's operations in stock TensorFlow ops, for a GPU or any CPU, with or without XLA.

Only the matrix products and the cache are ever float16. The residual stream, the layer norms,
softmax and the logits are float32.
"""

import math
from typing import NamedTuple

from gpt2run.backend.gpt2 import residual_stream
from gpt2run.host.tensorflow_import import Tensor, tf
from gpt2run.models.shape import Shape


class Grid(NamedTuple):
    """Sequences that advance together. Padding has a count of zero, or lies past the count."""

    tokens: Tensor  # [sequences, length]
    spans: Tensor  # [sequences, (slot, start, count)]
    columns: Tensor  # 0, 1, ... as far as any sequence reaches


class Variables(NamedTuple):
    shape: Shape
    weights: dict[str, Tensor]  # variables, by name
    # For each layer, keys and values [slots * heads * n_ctx + 1, head size]. Padding writes to the
    # last row. Rows are scattered in place, and only rows that have been written are gathered.
    cache: list[tuple[Tensor, Tensor]]

    @classmethod
    def of(cls, shape: Shape, weights: dict[str, Tensor], slots: int, dtype: str) -> "Variables":
        def cache() -> Tensor:  # not cleared, so that its pages cost nothing until they are written
            rows = slots * shape.n_head * shape.n_ctx + 1
            empty = tf.raw_ops.Empty(shape=[rows, shape.head_size], dtype=dtype, init=False)
            return tf.Variable(empty, trainable=False)

        variables = {name: tf.Variable(value, trainable=False) for name, value in weights.items()}
        return cls(shape, variables, [(cache(), cache()) for _ in range(shape.n_layer)])

    def hidden(self, grid: Grid) -> Tensor:
        """[sequences * length, width]"""
        return residual_stream(_Portable(self, grid), self.shape.n_layer)

    def logits(self, hidden: Tensor) -> Tensor:
        if "head/w" in self.weights:
            balanced = self.dense(self.normalise(hidden, "head_norm"), "head")
            return balanced[:, :-1] + balanced[:, -1:]
        table = self.weights[self.shape.output_table]
        return tf.matmul(self.normalise(hidden, "ln_f"), table, transpose_b=True)

    def normalise(self, x: Tensor, name: str) -> Tensor:
        x -= tf.reduce_mean(x, axis=-1, keepdims=True)
        x *= tf.math.rsqrt(tf.reduce_mean(x * x, axis=-1, keepdims=True) + self.shape.epsilon)
        return x * self.weights[f"{name}/g"] + self.weights[f"{name}/b"]

    def dense(self, x: Tensor, name: str) -> Tensor:
        weights = self.weights[f"{name}/w"]
        product = tf.matmul(tf.cast(x, weights.dtype), weights)
        return tf.cast(product, tf.float32) + self.weights[f"{name}/b"]


class _Portable:
    def __init__(self, model: Variables, grid: Grid) -> None:
        self._model, self._shape, self._tokens = model, model.shape, grid.tokens
        shape = model.shape
        slot, start, count = (column[:, None] for column in tf.unstack(grid.spans, 3, axis=1))
        offsets = tf.range(tf.shape(grid.tokens)[1])
        real = offsets < count
        self._positions = tf.where(real, start + offsets, 0)  # [sequences, length]
        first_rows = ((slot * shape.n_head + tf.range(shape.n_head)) * shape.n_ctx)[:, :, None]
        spare_row = model.cache[0][0].shape[0] - 1
        # Cache rows: [sequences, heads, length] to write, [sequences, heads, columns] to read.
        self._writes = tf.where(real[:, None], first_rows + self._positions[:, None], spare_row)
        last = tf.maximum(start + count - 1, 0)
        self._reads = first_rows + tf.minimum(grid.columns, last)[:, None]
        self._visible = grid.columns <= self._positions[:, None, :, None]

    def embed(self) -> Tensor:
        # Gathering from a variable itself would make TensorFlow copy it for every dense read.
        tokens, positions = (
            tf.cast(tf.gather(self._model.weights[name].read_value(), ids), tf.float32)
            for name, ids in (("wte", self._tokens), ("wpe", self._positions))
        )
        return tf.reshape(tokens + positions, [-1, self._shape.n_embd])

    def linear(
        self, x: Tensor, name: str, norm: str = "", gelu: bool = False, residual: Tensor = None
    ) -> Tensor:
        y = self._model.dense(self._model.normalise(x, norm) if norm else x, name)
        if gelu:
            y *= 0.5 * (1 + tf.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y * y * y)))
        return y if residual is None else y + residual

    def attend(self, qkv: Tensor, layer: int) -> Tensor:
        shape = self._shape
        split = tf.reshape(qkv, [tf.shape(self._tokens)[0], -1, 3, shape.n_head, shape.head_size])
        q, k, v = tf.unstack(tf.transpose(split, [2, 0, 3, 1, 4]), 3)
        keys, values = map(self._extend, self._model.cache[layer], (k, v))
        scores = tf.matmul(q / math.sqrt(shape.head_size), keys, transpose_b=True)
        mixed = tf.matmul(tf.nn.softmax(tf.where(self._visible, scores, -1e30)), values)
        return tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, shape.n_embd])

    def _extend(self, cache: Tensor, new: Tensor) -> Tensor:
        """Writes the new rows, and returns [sequences, heads, columns, head size]."""
        write = tf.raw_ops.ResourceScatterUpdate(
            resource=cache.handle, indices=self._writes, updates=tf.cast(new, cache.dtype)
        )
        with tf.control_dependencies([write]):
            rows = tf.raw_ops.ResourceGather(
                resource=cache.handle, indices=self._reads, dtype=cache.dtype
            )
        return tf.cast(rows, tf.float32)
