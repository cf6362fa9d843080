"""How many prompt tokens a step takes on each path. The server and the planner both ask here."""

from gpt2run.backend.native.instruction_sets import INSTRUCTION_SETS

_CHUNKS: dict[str, int] = {name: each.prefill_chunk for name, each in INSTRUCTION_SETS.items()}


def prefill_chunk(kernels: str = "portable", gpu: bool = False) -> int:
    """`kernels` is as /ready gives it."""
    return 128 if gpu else _CHUNKS.get(kernels, 32)
