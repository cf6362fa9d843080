"""The file with which sampling skips most of the output layer.

It holds the layer with two bits a weight, for bounding every logit, and then its int8 weights token
by token, for computing exactly those that could matter. docs/reference/formats.md has the format.
"""

from typing import TYPE_CHECKING, Any

from gpt2run.models.bundle.layout import BLOCK, Place, padded
from gpt2run.models.shape import Floats, Shape

if TYPE_CHECKING:
    from numpy.typing import NDArray

SMALLEST_VOCABULARY = 8192  # below it, the candidates would be too much of the layer
WIDEST = 4096  # whose coarse scores fit 16 bits
STEP = 0.996  # in deviations: the best for rounding normal values to four levels
LEAST_ERROR = 0.3  # A token's error counts as at least this share of its scale.


def screen_layout(shape: Shape) -> dict[str, Place]:
    inputs, outputs = padded(shape.n_embd), padded(shape.n_vocab + 1)
    coarse = Place(0, "u1", (outputs // BLOCK, inputs // 4, BLOCK))
    scale = Place(coarse.end, "<f4", (outputs,))
    errors = Place(scale.end, "<f4", (outputs,))
    return {
        "coarse": coarse,
        "coarse_scale": scale,
        "errors": errors,
        "rows": Place(errors.end, "u1", (outputs, inputs)),
    }


def screen_bytes(shape: Shape) -> int:
    suits = shape.n_vocab >= SMALLEST_VOCABULARY and shape.n_embd <= WIDEST
    return screen_layout(shape)["rows"].end if suits else 0


def screen_arrays(strips: "NDArray[Any]", scale: Floats, rotated: bool) -> list["NDArray[Any]"]:
    """In the file's order, from the output layer as the weights file has it.

    The coarse weights are always under the Hadamard transform. Otherwise a few large weights would
    give some tokens errors far beyond their deviation.
    """
    import numpy as np

    from gpt2run.models.bundle.quantise import ZERO, transformed

    rows = strips.transpose(0, 2, 1, 3).reshape(scale.size, -1)
    coarse = np.empty((len(strips), rows.shape[1] // 4, BLOCK), np.uint8)
    coarse_scale, errors = np.empty_like(scale), np.empty_like(scale)
    for number in range(len(strips)):
        tokens = slice(number * BLOCK, (number + 1) * BLOCK)
        weights = rows[tokens].astype(np.float32) - ZERO
        if not rotated:
            weights = transformed(weights.T).T / np.float32(BLOCK)
        squares = (weights**2).mean(axis=1, keepdims=True)
        levels = np.clip(np.floor(weights / (STEP * np.sqrt(squares) + 1e-9)) + 2, 0, 3)
        centred = levels - 1.5
        # This scale makes a token's coarse logit unbiased when the input points its way.
        unit = squares / np.maximum((centred * weights).mean(axis=1, keepdims=True), 1e-9)
        error = np.sqrt(((centred * unit - weights) ** 2).mean(axis=1))
        coarse_scale[tokens] = scale[tokens] * unit[:, 0]
        errors[tokens] = scale[tokens] * np.maximum(error, LEAST_ERROR * unit[:, 0])
        fours = levels.astype(np.uint8).reshape(2, BLOCK // 2, -1, 4)
        packed = sum(fours[..., step] << 2 * step for step in range(4))
        coarse[number] = np.transpose(packed).reshape(-1, BLOCK)  # outputs 0, 32, 1, 33, ...
    return [coarse, coarse_scale, errors, rows]
