"""What a model needs in memory. The server, `doctor`, the planner and the manifests all ask here.

The figures leave out the pages of TensorFlow's libraries, which the kernel takes back at need.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from gpt2run.console.wording import size_text
from gpt2run.engine.types import KV_BLOCK, kv_blocks
from gpt2run.errors import UserError
from gpt2run.models.bundle.layout import padded, weights_bytes
from gpt2run.models.bundle.screen import screen_bytes
from gpt2run.models.precision import Precision, traits
from gpt2run.models.shape import Shape

# These are measured, and rounded up: see docs/reference/sizes.md.
RUNTIME_BYTES = 170 * 10**6  # the runner and gunicorn's master
WORKER_BYTES = 50 * 10**6
TENSORFLOW_BYTES = 350 * 10**6  # its Python package, which only the portable path imports
# Those hold GPT-2's vocabulary. Each further token takes this in the tokenizer and the runner.
USUAL_TOKENS, TOKEN_BYTES = 50257, 700
USABLE_SHARE = 0.9  # of the host's limit
GPU_WORKSPACE_BYTES = 500 * 10**6  # an allowance for activations and logits, not a measurement
# Of a card, outside TensorFlow's allocator: the 1,536 MiB that it keeps back for CUDA's libraries
# when it is given no limit, and CUDA's own context.
GPU_RESERVED_BYTES = 1840 * 2**20
DEFAULT_MAX_BATCH = 16


def kv_block_bytes(shape: Shape) -> int:
    """The native KV cache for a block of tokens: a byte a channel, and a scale for each head."""
    return KV_BLOCK * shape.n_layer * shape.kv_heads * 2 * (padded(shape.head_size) + 4)


def context_bytes(shape: Shape, precision: Precision, tokens: int | None = None) -> int:
    """The KV cache of one sequence of that many tokens, or else of the usual context."""
    tokens = planned_context(shape, tokens)
    if traits(precision).paged_kv_cache:
        return kv_blocks(tokens) * kv_block_bytes(shape)
    width = shape.kv_heads * shape.head_size
    return shape.n_layer * 2 * tokens * width * (2 if precision == "float16" else 4)


def planned_context(shape: Shape, context_length: int | None) -> int:
    """The tokens for each sequence that memory is shared out by."""
    return min(shape.n_ctx, context_length or shape.usual_context)


def resident_bytes(shape: Shape, precision: Precision) -> int:
    """The weights that stay in memory. The native path reads embeddings from the file."""
    if not traits(precision).kernels:
        return weights_bytes(shape, precision)
    embeddings = 2 * (shape.n_vocab + (0 if shape.is_llama else shape.n_ctx)) * shape.n_embd
    return weights_bytes(shape, precision) - embeddings + screen_bytes(shape)


def model_bytes(shape: Shape, precision: Precision) -> int:
    """All that a loaded model takes, but for its KV cache."""
    return resident_bytes(shape, precision) + TOKEN_BYTES * max(0, shape.n_vocab - USUAL_TOKENS)


def conversion_bytes(shape: Shape) -> int:
    """The most that is held at once: two copies of the output table, and room to work."""
    return 3 * 4 * shape.n_vocab * shape.n_embd


def limit_needed(
    shape: Shape, precision: Precision, contexts: int, context_length: int | None = None
) -> int:
    """The memory limit of a CPU instance that holds this many contexts at once."""
    return limit_for_models([(shape, precision)], contexts, context_length=context_length)


def limit_for_models(
    models: list[tuple[Shape, Precision]],
    contexts: int,
    workers: int = 1,
    context_length: int | None = None,
) -> int:
    """The same, with all these models loaded. The first is the default."""
    context, paged = context_bytes(*models[0], context_length), traits(models[0][1]).paged_kv_cache
    plan = MemoryPlan(contexts, 0, contexts * context if paged else 0, context, context_length)
    floats = next((each for _, each in models if not traits(each).kernels), models[0][1])
    size = plan.kv_bytes + sum(plan.charges(*model).size_bytes for model in models)
    return MemoryBudget.on_host(0, workers, floats).limit_for(size)


def gpu_limit(card_bytes: int, cap: int | None = None) -> int:
    """TensorFlow's one limit on a card or a slice. The budget starts from it too."""
    usable = max(0, card_bytes - GPU_RESERVED_BYTES)
    return min(usable, cap or usable)


class Charges(NamedTuple):
    size_bytes: int  # A model counts for this in the weights cache,
    kv_block_bytes: int  # and a block of its tokens for this in the KV cache.
    n_ctx: int  # This is the longest context that it gets.


class MemoryPlan(NamedTuple):
    max_batch: int
    weights_bytes: int  # the weights cache
    kv_bytes: int  # the native KV cache, which all int8 models share
    kv_context_bytes: int  # the most that one sequence of the planned length counts for in it
    context_length: int | None = None  # Without it, memory is planned for the usual context.

    def charges(self, shape: Shape, precision: Precision) -> Charges:
        """The part of a KV cache that the shared budget does not cover counts with the weights."""
        tokens = planned_context(shape, self.context_length)
        weights = model_bytes(shape, precision)
        context = context_bytes(shape, precision, tokens)
        if not (traits(precision).paged_kv_cache and self.kv_bytes):
            return Charges(weights + self.max_batch * context, 0, tokens)
        covered = min(context, self.kv_context_bytes)
        block = covered // kv_blocks(tokens)
        if not self.context_length:  # One sequence may take all of the cache.
            tokens = min(shape.n_ctx, self.kv_bytes // block * KV_BLOCK)
        size = weights + self.kv_bytes * (context - covered) // self.kv_context_bytes
        return Charges(size, block, tokens)


@dataclass(frozen=True)
class MemoryBudget:
    """Memory of one kind, and what is taken before any model."""

    limit: int
    taken: int
    usable_share: float = 1
    name: str = "the memory limit"
    advice: str = "raise the limit (--memory on Cloud Run)"

    @classmethod
    def on_host(cls, limit: int, workers: int = 1, precision: Precision = "int8") -> "MemoryBudget":
        runtime = RUNTIME_BYTES + (0 if traits(precision).kernels else TENSORFLOW_BYTES)
        return cls(limit, runtime + workers * WORKER_BYTES, USABLE_SHARE)

    @classmethod
    def on_gpu(cls, limit: int) -> "MemoryBudget":
        return cls(limit, GPU_WORKSPACE_BYTES, 1, "the GPU's memory", "raise --gpu-memory")

    def less(self, size: int, remedy: str = "") -> "MemoryBudget":
        return replace(self, taken=self.taken + size, advice=remedy + self.advice)

    @property
    def free(self) -> int:
        return int(self.limit * self.usable_share) - self.taken

    def limit_for(self, size: int) -> int:
        return math.ceil((self.taken + size + 1) / self.usable_share)

    def require(self, size: int, what: str, remedy: str = "") -> None:
        if size > self.free:
            raise UserError(
                f"{what} needs {size_text(self.limit_for(size))} in all, and {self.name} is "
                f"{size_text(self.limit)}: {remedy}{self.advice}"
            )

    def contexts(self, shape: Shape, precision: Precision, tokens: int | None = None) -> int:
        """The contexts that fit beside the weights."""
        left = self.free - model_bytes(shape, precision)
        return left // context_bytes(shape, precision, tokens)

    def must_skip_screening(self, shape: Shape, context_length: int | None) -> bool:
        """Screening's copies of a large vocabulary can be all that keeps a model from fitting."""
        return shape.n_vocab > USUAL_TOKENS and self.contexts(shape, "int8", context_length) < 1

    def plan(
        self,
        shape: Shape,
        precision: Precision,
        max_batch: int | None = None,
        weights_cache: int | None = None,
        context_length: int | None = None,
        is_alone: bool = True,
    ) -> MemoryPlan:
        """Shares this memory out for a server's first model, or raises if it cannot serve.

        The native KV cache needs room for only one context, and the portable one has a context for
        each sequence of the batch. A model that `is_alone` gets what is left for longer ones.
        """
        tokens, weights = planned_context(shape, context_length), model_bytes(shape, precision)
        context = context_bytes(shape, precision, tokens)
        fits = self.contexts(shape, precision, tokens)
        paged = traits(precision).paged_kv_cache
        batch = max_batch or max(1, DEFAULT_MAX_BATCH if paged else min(DEFAULT_MAX_BATCH, fits))
        least = 1 if paged else batch
        what = f"one request of {tokens} tokens" if least == 1 else f"a batch of {least}"
        remedy = "lower --context-length, or " if weights < self.free else ""
        self.require(
            weights + least * context,
            f"the model ({size_text(weights)}) with {what} ({size_text(least * context)})",
            f"lower --max-batch to {fits}, or " if fits > 0 else remedy,
        )
        left = self.free - max(weights, weights_cache or 0)
        longest = shape.n_ctx if is_alone and not context_length else tokens
        kv_bytes = 0
        if paged:
            kv_bytes = max(context, min(batch * context_bytes(shape, precision, longest), left))
        elif longest > tokens:
            held = left // (batch * context_bytes(shape, precision, KV_BLOCK)) * KV_BLOCK
            context_length = max(tokens, min(longest, held))
        weights_cache = weights_cache or self.free - kv_bytes
        self.require(weights_cache + kv_bytes, "the weights cache", "lower --weights-cache, or ")
        return MemoryPlan(batch, weights_cache, kv_bytes, context, context_length)
