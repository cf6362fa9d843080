"""The one table of instruction sets, for the settings, the build, the kernels and the planner."""

from typing import Literal, NamedTuple

KernelsName = Literal["avx512-vnni", "avx2", "reference"]


class InstructionSet(NamedTuple):
    machines: tuple[str, ...]  # as `platform.machine` names them; empty for any
    flags: tuple[str, ...]  # for its own source file only
    supported: str  # a C++ expression: whether this CPU can run it
    # The prompt tokens that a step takes. More would read a prompt sooner and hold other streams
    # up for longer (docs/performance.md).
    prefill_chunk: int


def _x86(features: str, prefill_chunk: int) -> InstructionSet:
    flags = tuple(f"-m{feature}" for feature in features.split())
    supported = " && ".join(f'__builtin_cpu_supports("{feature}")' for feature in features.split())
    return InstructionSet(("x86_64", "amd64"), flags, supported, prefill_chunk)


# Fastest first. Each is compiled from the file of its name in kernels/.
INSTRUCTION_SETS: dict[KernelsName, InstructionSet] = {
    "avx512-vnni": _x86("avx2 fma avx512f avx512bw avx512dq avx512vnni", 32),
    "avx2": _x86("avx2 fma", 16),
    "reference": InstructionSet((), (), "true", 16),
}
