"""GPT-2's operations in NumPy and float32, holding one tensor at a time.

Conversion uses them to calibrate and to measure int8, in memory that does not grow with depth.
"""

import math

import numpy as np
from numpy.typing import NDArray

from gpt2run.backend.gpt2 import residual_stream
from gpt2run.backend.scores import log_softmax
from gpt2run.models.formats.stored import Checkpoint
from gpt2run.models.shape import Floats


def final_hidden(checkpoint: Checkpoint, token_ids: NDArray[np.int64]) -> Floats:
    """The output layer's input for whole sequences: [sequences, length] to [..., width]."""
    ops = _Reference(checkpoint, token_ids)
    return ops.normalise(residual_stream(ops, checkpoint.shape.n_layer), "ln_f").reshape(
        *token_ids.shape, -1
    )


class _Reference:
    def __init__(self, checkpoint: Checkpoint, token_ids: NDArray[np.int64]) -> None:
        self._read, self._shape, self._token_ids = checkpoint.read, checkpoint.shape, token_ids

    def embed(self) -> Floats:
        x = self._read("wte")[self._token_ids] + self._read("wpe")[: self._token_ids.shape[1]]
        return x.reshape(-1, self._shape.n_embd)

    def normalise(self, x: Floats, name: str) -> Floats:
        y: Floats = x - x.mean(axis=-1, keepdims=True)
        y /= np.sqrt((y * y).mean(axis=-1, keepdims=True) + self._shape.epsilon)
        y *= self._read(f"{name}/g")
        y += self._read(f"{name}/b")
        return y

    def linear(
        self,
        x: Floats,
        name: str,
        norm: str = "",
        gelu: bool = False,
        residual: "Floats | None" = None,
    ) -> Floats:
        y = (self.normalise(x, norm) if norm else x) @ self._read(f"{name}/w")
        y += self._read(f"{name}/b")
        if gelu:
            y *= 0.5 * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y * y * y)))
        return y if residual is None else y + residual

    def attend(self, qkv: Floats, layer: int) -> Floats:
        (sequences, length), shape = self._token_ids.shape, self._shape
        split = qkv.reshape(sequences, length, 3, shape.n_head, shape.head_size)
        q, k, v = split.transpose(2, 0, 3, 1, 4)  # [sequences, heads, length, head size]
        scores = q @ k.swapaxes(-1, -2) / math.sqrt(shape.head_size)
        scores[..., ~np.tri(length, dtype=bool)] = -np.inf
        mixed: Floats = np.exp(log_softmax(scores)) @ v
        return mixed.transpose(0, 2, 1, 3).reshape(-1, shape.n_embd)
