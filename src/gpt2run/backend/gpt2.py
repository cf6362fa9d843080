"""GPT-2's forward pass, written once over a set of operations on rows of tokens."""

from collections.abc import Callable
from typing import Protocol, TypeVar

T = TypeVar("T")


class Operations(Protocol[T]):
    def embed(self) -> T:
        """Each row's token embedding plus its position's: [rows, width]."""

    def linear(
        self, x: T, name: str, norm: str = "", gelu: bool = False, residual: T | None = None
    ) -> T:
        """gelu?(norm?(x) @ w + b) + residual?, with the weights under those names."""

    def attend(self, qkv: T, layer: int) -> T:
        """Causal attention over each row's own sequence: [rows, 3 * width] to [rows, width]."""


def residual_stream(ops: Operations[T], n_layer: int, pick: Callable[[T], T] = lambda x: x) -> T:
    """[rows, width], before the last layer norm.

    `pick` takes the rows that are wanted. Of the last layer, the others need only keys and values.
    """
    x = ops.embed()
    for layer in range(n_layer):
        qkv = ops.linear(x, f"h{layer}/attn/c_attn", norm=f"h{layer}/ln_1")
        mixed = ops.attend(qkv, layer)
        if layer == n_layer - 1:
            x, mixed = pick(x), pick(mixed)
        x = ops.linear(mixed, f"h{layer}/attn/c_proj", residual=x)
        inner = ops.linear(x, f"h{layer}/mlp/c_fc", norm=f"h{layer}/ln_2", gelu=True)
        x = ops.linear(inner, f"h{layer}/mlp/c_proj", residual=x)
    return x
