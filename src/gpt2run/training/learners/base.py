"""What both kinds of training share: a session, a summed loss and the optimiser."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gpt2run.host.tensorflow_import import Tensor, session_config, tf
from gpt2run.models.shape import Floats
from gpt2run.training.examples import Example

Arrays = Mapping[str, Floats]
Feeds = dict[Tensor, Any]

BETAS, EPSILON, LARGEST_NORM = (0.9, 0.999), 1e-8, 1.0
TEMPERATURE, TOP_K = 0.8, 40  # The report's samples are drawn with these.


class Diverged(Exception):
    """A loss or a gradient is not finite. The weights have not taken that step."""


class Learner(ABC):
    """A subclass builds its graph in `self.session.graph`, and then calls `_learn`."""

    def __init__(self, threads: int, on_gpu: bool) -> None:
        config = session_config(threads, on_gpu)
        config.gpu_options.allow_growth = True
        self.session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        self._steps = 0  # The optimiser has taken this many.

    @abstractmethod
    def weights(self) -> Arrays: ...

    @abstractmethod
    def set_weights(self, weights: Arrays) -> None: ...

    @abstractmethod
    def samples(self, prompt_ids: list[int], length: int, count: int) -> list[list[int]]:
        """The new ids of each."""

    @abstractmethod
    def _feeds(self, examples: Sequence[Example]) -> Iterator[Feeds]:
        """One for each part of the examples that is computed at once."""

    def loss(self, examples: Sequence[Example]) -> float:
        """In nats for each scored token."""
        total = sum(self.session.run(self._measured, feeds) for feeds in self._feeds(examples))
        return float(total) / _scored(examples)

    def rehearse(self, examples: Sequence[Example]) -> None:
        """Does nearly all of a step's work, and learns nothing."""
        self._add_gradients(examples)
        self.session.run(self._clear)

    def gradients(self, examples: Sequence[Example]) -> list[Floats]:
        """Of that loss, for each variable. It learns nothing."""
        self._add_gradients(examples)
        sums = [each / _scored(examples) for each in self.session.run(self._sums)]
        self.session.run(self._clear)
        return sums

    def step(self, examples: Sequence[Example], learning_rate: float) -> float:
        """One step of Adam on the mean loss, which it returns, with the gradient's norm clipped."""
        total, count = self._add_gradients(examples), _scored(examples)
        norm = float(self.session.run(self._norm)) / count
        if not math.isfinite(total + norm):
            raise Diverged
        self._steps += 1
        factor = LARGEST_NORM / max(norm, LARGEST_NORM) / count
        numbers = [learning_rate, factor, *(beta**self._steps for beta in BETAS)]
        self.session.run(self._apply, {self._numbers: numbers})
        self.session.run(self._clear)
        return total / count

    def optimiser_state(self) -> dict[str, Any]:
        return dict(self.session.run(self._moments), steps=np.array([self._steps]))

    def set_optimiser_state(self, state: Mapping[str, Any]) -> None:
        """Raises `KeyError` or `ValueError` if it is another model's."""
        self._assign(self._moments, state)
        self._steps = int(state["steps"][0])

    def close(self) -> None:
        self.session.close()

    def _assign(self, variables: Mapping[str, Any], values: Arrays) -> None:
        feeds = {v.initializer.inputs[1]: values[n].reshape(v.shape) for n, v in variables.items()}
        self.session.run([variable.initializer for variable in variables.values()], feeds)

    def _add_gradients(self, examples: Sequence[Example]) -> float:
        return sum(float(self.session.run(self._add, feeds)[0]) for feeds in self._feeds(examples))

    def _learn(
        self, variables: Mapping[str, Any], gradients: list[Tensor], loss: Tensor, measured: Tensor
    ) -> None:
        """`loss` and `measured` are the same sum, with its gradients and without."""

        def zeros(like: Any) -> Any:
            return tf.Variable(tf.zeros(like.shape), trainable=False)

        self._measured, self._sums = measured, [zeros(each) for each in variables.values()]
        self._moments = {f"{k}/{name}": zeros(v) for k in "mv" for name, v in variables.items()}
        pairs = zip(self._sums, map(tf.convert_to_tensor, gradients), strict=True)
        self._add = loss, [each.assign_add(more, read_value=False) for each, more in pairs]
        self._norm = tf.linalg.global_norm(self._sums)
        self._clear = [each.initializer for each in self._sums]
        self._numbers = tf.compat.v1.placeholder(tf.float32, [4])
        rate, factor, *powers = tf.unstack(self._numbers)
        self._apply = [
            tf.raw_ops.ResourceApplyAdam(
                var=variable.handle,
                m=self._moments[f"m/{name}"].handle,
                v=self._moments[f"v/{name}"].handle,
                beta1_power=powers[0],
                beta2_power=powers[1],
                lr=rate,
                beta1=BETAS[0],
                beta2=BETAS[1],
                epsilon=EPSILON,
                grad=total * factor,
            )
            for (name, variable), total in zip(variables.items(), self._sums, strict=True)
        ]
        self.session.run([*self._clear, *(each.initializer for each in self._moments.values())])


def _scored(examples: Sequence[Example]) -> int:
    return sum(int(each.scored.sum()) for each in examples)
