"""Where each array lies in a bundle's weights file, as docs/reference/formats.md promises."""

import math
from typing import NamedTuple

from gpt2run.models.precision import Precision
from gpt2run.models.shape import Shape

BLOCK = 64  # the kernels' unit of width, and every array's alignment in bytes


class Place(NamedTuple):
    offset: int
    dtype: str  # as NumPy writes it, ending in its size
    dimensions: tuple[int, ...]

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.dimensions) * int(self.dtype[-1])


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def is_rotated(shape: Shape) -> bool:
    """Whether its int8 weights expect each block of their input under the Hadamard transform."""
    return shape.is_llama


def logical_tensors(shape: Shape, precision: Precision) -> dict[str, tuple[int, ...]]:
    """The checkpoint's tensors. Below float32 the output layer is `head`, which is balanced."""
    tensors = shape.tensors()
    if precision != "float32":
        tensors.pop("lm_head", None)
        tensors["head_norm/g"] = tensors["head_norm/b"] = (shape.n_embd,)
        tensors["head/w"] = (shape.n_embd, shape.n_vocab + 1)
        tensors["head/b"] = (shape.n_vocab + 1,)
    return tensors


def layout(shape: Shape, precision: Precision) -> dict[str, Place]:
    arrays: list[tuple[str, str, tuple[int, ...]]] = []
    for name, dimensions in logical_tensors(shape, precision).items():
        if len(dimensions) == 1:
            arrays.append((name, "<f4", (padded(dimensions[0]),)))
        elif precision == "int8" and name.endswith("/w"):
            inputs, outputs = map(padded, dimensions)
            arrays.append((name, "u1", (outputs // BLOCK, inputs // 4, BLOCK, 4)))
            arrays.append((f"{name}/scale", "<f4", (outputs,)))
        else:
            arrays.append((name, "<f4" if precision == "float32" else "<f2", dimensions))
    if precision == "int8" and shape.is_llama:
        heads = (shape.kv_heads, padded(shape.head_size))
        for layer in range(shape.n_layer):
            arrays += ((f"h{layer}/attn/key_{each}", "<f4", heads) for each in ("centre", "spread"))
    places, offset = {}, 0
    for name, dtype, dimensions in arrays:
        places[name] = Place(offset, dtype, dimensions)
        offset = padded(places[name].end)
    return places


def weights_bytes(shape: Shape, precision: Precision) -> int:
    return max(place.end for place in layout(shape, precision).values())
