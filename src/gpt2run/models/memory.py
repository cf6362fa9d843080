"""What a model needs in memory, so that a server that cannot fit says so before it is killed."""

from dataclasses import dataclass, replace

from gpt2run.console.wording import size_text
from gpt2run.errors import UserError
from gpt2run.models.bundle.layout import Precision, padded, weights_bytes
from gpt2run.models.shape import Shape

# The runner with TensorFlow imported and gunicorn's master, then each worker: see docs/hardware.md.
RUNTIME_BYTES = 700 * 10**6
WORKER_BYTES = 100 * 10**6
GPU_WORKSPACE_BYTES = 500 * 10**6  # an allowance for activations and logits, not a measurement
DEFAULT_MAX_BATCH = 16


def context_bytes(shape: Shape, precision: Precision) -> int:
    """The keys and values of one full window."""
    if precision == "int8":  # float16, padded for the kernels
        return shape.n_layer * shape.n_head * 2 * padded(shape.n_ctx) * padded(shape.head_size) * 2
    return shape.n_layer * 2 * shape.n_ctx * shape.n_embd * (2 if precision == "float16" else 4)


def resident_bytes(shape: Shape, precision: Precision) -> int:
    """The weights that stay in memory. The native path reads embeddings from the file."""
    embeddings = 2 * (shape.n_vocab + shape.n_ctx) * shape.n_embd if precision == "int8" else 0
    return weights_bytes(shape, precision) - embeddings


def conversion_bytes(shape: Shape) -> int:
    """The most that is held at once: two copies of the output table, and room to work."""
    return 3 * 4 * shape.n_vocab * shape.n_embd


@dataclass(frozen=True)
class MemoryBudget:
    """Memory of one kind, and what is taken before any model."""

    limit: int
    taken: int
    name: str = "the memory limit"
    advice: str = "raise the limit (--memory on Cloud Run)"

    @classmethod
    def on_host(cls, limit: int, workers: int) -> "MemoryBudget":
        return cls(limit, RUNTIME_BYTES + workers * WORKER_BYTES)

    def with_runner(self, used: int) -> "MemoryBudget":
        """With all that the runner holds now counted as taken."""
        advice = f"lower --weights-cache, or {self.advice}"
        return replace(self, taken=self.taken + max(0, used - RUNTIME_BYTES), advice=advice)

    @property
    def free(self) -> int:
        return self.limit - self.taken

    def require(self, size: int, what: str, remedy: str = "") -> None:
        if size > self.free:
            raise UserError(
                f"{what} needs {size_text(self.taken + size)} in all, and {self.name} is "
                f"{size_text(self.limit)}: {remedy}{self.advice}"
            )

    def max_batch(self, weights: int, slot: int, wanted: int | None) -> int:
        """The batch that fits with every slot full. Raises if `wanted`, or even one, does not."""
        fits = (self.free - weights) // slot
        batch = wanted or max(1, min(DEFAULT_MAX_BATCH, fits))
        what = f"the model ({size_text(weights)}) with a batch of {batch} ({size_text(slot)} each)"
        remedy = f"lower --max-batch to {fits}, or " if fits > 0 else ""
        self.require(weights + batch * slot, what, remedy)
        return batch
