"""A GPT-2's sizes, and the tensors that a model of those sizes has."""

import math
from typing import TYPE_CHECKING, Annotated, TypeAlias

from msgspec import Meta, Struct

if TYPE_CHECKING:  # the native path serves without NumPy
    import numpy as np
    from numpy.typing import NDArray

Floats: TypeAlias = "NDArray[np.float32]"
Size = Annotated[int, Meta(ge=1, le=2**20)]


class Shape(Struct, frozen=True):
    n_vocab: Size
    n_ctx: Annotated[int, Meta(ge=2, le=2**16)]
    n_embd: Size
    n_head: Size
    n_layer: Annotated[int, Meta(ge=1, le=1024)]
    n_inner: Size
    end_id: Annotated[int, Meta(ge=0)]
    epsilon: Annotated[float, Meta(gt=0, lt=1)] = 1e-5
    tied: bool = True  # the output layer is the token embedding

    def __post_init__(self) -> None:
        if self.n_embd % self.n_head:
            raise ValueError(f"a width of {self.n_embd} does not divide into {self.n_head} heads")
        if self.end_id >= self.n_vocab:
            raise ValueError(f"the end token {self.end_id} is not among {self.n_vocab} tokens")

    @property
    def head_size(self) -> int:
        return self.n_embd // self.n_head

    @property
    def output_table(self) -> str:
        return "wte" if self.tied else "lm_head"

    @property
    def parameters(self) -> int:
        return sum(math.prod(dimensions) for dimensions in self.tensors().values())

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """By OpenAI's names, in the order of use. A dense layer's `w` is [inputs, outputs]."""
        width = self.n_embd
        tensors: dict[str, tuple[int, ...]] = {
            "wte": (self.n_vocab, width),
            "wpe": (self.n_ctx, width),
        }
        for layer in range(self.n_layer):
            for norm, block, middle, expanded, inner in (
                ("ln_1", "attn", "c_attn", 3 * width, width),
                ("ln_2", "mlp", "c_fc", self.n_inner, self.n_inner),
            ):
                tensors[f"h{layer}/{norm}/g"] = tensors[f"h{layer}/{norm}/b"] = (width,)
                tensors[f"h{layer}/{block}/{middle}/w"] = (width, expanded)
                tensors[f"h{layer}/{block}/{middle}/b"] = (expanded,)
                tensors[f"h{layer}/{block}/c_proj/w"] = (inner, width)
                tensors[f"h{layer}/{block}/c_proj/b"] = (width,)
        tensors["ln_f/g"] = tensors["ln_f/b"] = (width,)
        if not self.tied:
            tensors["lm_head"] = (self.n_vocab, width)
        return tensors
