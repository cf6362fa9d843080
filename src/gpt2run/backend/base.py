"""What both paths share: one finalised graph in one `tf.compat.v1.Session`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from gpt2run.backend.batch import Batch, pack, unpack
from gpt2run.engine.types import Draw, Outcome, Span
from gpt2run.host.tensorflow_import import tf
from gpt2run.models.bundle.reader import Bundle
from gpt2run.models.shape import Floats

Tensor = Any


class SessionBackend(ABC):
    """Holds one model, its session and its cache, and nothing global."""

    prefill_chunk: int

    def __init__(self, bundle: Bundle, graph: Any, config: Any) -> None:
        self.bundle = bundle
        shape = bundle.shape
        self.n_vocab, self.n_ctx, self.end_id = shape.n_vocab, shape.n_ctx, shape.end_id
        # Rewriting the graph takes longer than a cold start can spare, and finds nothing to do.
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
        config.inter_op_parallelism_threads = -1  # ops run on the calling thread
        graph.finalize()
        self.session = tf.compat.v1.Session(graph=graph, config=config)

    @abstractmethod
    def run(self, batch: Batch, with_logits: bool) -> tuple[list[int], Floats | None]:
        """A token for each draw and, if asked for, the logits [logit_rows, n_vocab]."""

    def step(self, spans: Sequence[Span]) -> list[Outcome]:
        with_logits = any(span.top_logprobs is not None for span in spans)
        return unpack(spans, *self.run(pack(spans), with_logits))

    def logits(self, token_ids: Sequence[int], slot: int = 0, start: int = 0) -> Floats:
        """[tokens, n_vocab]: the logits after each token, of at most `prefill_chunk`."""
        span = Span(slot, start, list(token_ids), next_ids=token_ids)
        logits = self.run(pack([span]), with_logits=True)[1]
        assert logits is not None
        return logits

    def warm_up(self) -> None:
        """Pages in the weights, and does all that TensorFlow leaves to a first run."""
        for top_logprobs in (None, 0):
            self.step([Span(0, 0, [0], Draw(1.0, 0, 1.0, 0.0, 0.5), None, top_logprobs)])

    @abstractmethod
    def release(self, slot: int) -> None:
        """Gives back the slot's memory, where that can be done."""

    def close(self) -> None:
        self.session.close()
        self.bundle.close()

    def callable(self, feeds: Sequence[Tensor], fetches: Sequence[Tensor]) -> Callable[..., Any]:
        """`Session.run` for fixed feeds and fetches, without its Python overhead."""
        from tensorflow.core.protobuf.config_pb2 import CallableOptions

        options = CallableOptions(feed=[t.name for t in feeds], fetch=[t.name for t in fetches])
        # The public `make_callable` falls back to `run` as soon as anything is fed.
        function: Callable[..., Any] = self.session._make_callable_from_options(options)
        return function
