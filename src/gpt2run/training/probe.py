"""Measures and samples the model that gpt-2-simple is training, in its own session."""

from functools import cached_property
from typing import Any

from gpt2run.host.tensorflow_import import tf
from gpt2run.models.shape import Shape
from gpt2run.training.base_model import hparams

TEMPERATURE, TOP_P = 0.8, 0.95


class Probe:
    """Its graphs are built at their first use, when the model's variables exist."""

    def __init__(self, session: Any, shape: Shape) -> None:
        from gpt_2_simple.src import model

        self._session, self._hparams = session, model.default_hparams()
        self._hparams.override_from_dict(hparams(shape))
        self._samplers: dict[tuple[tuple[int, ...], int, int], Any] = {}

    def loss(self, ids: list[int], window: int) -> float:
        """The mean over every token but the first."""
        passage, total = self._summed_loss
        passages = (ids[at : at + window] for at in range(0, len(ids) - 1, window - 1))
        losses = (self._session.run(total, {passage: [each]}) for each in passages)
        return sum(map(float, losses)) / (len(ids) - 1)

    def samples(self, prompt_ids: list[int], length: int, count: int) -> list[list[int]]:
        """The new ids of each."""
        from gpt_2_simple.src import sample

        key = (tuple(prompt_ids), length, count)
        if key not in self._samplers:
            self._samplers[key] = sample.sample_sequence(
                hparams=self._hparams,
                length=length,
                context=tf.constant([prompt_ids] * count),
                batch_size=count,
                temperature=TEMPERATURE,
                top_p=TOP_P,
            )
        return [ids[len(prompt_ids) :].tolist() for ids in self._session.run(self._samplers[key])]

    @cached_property
    def _summed_loss(self) -> tuple[Any, Any]:
        from gpt_2_simple.src import model

        passage = tf.compat.v1.placeholder(tf.int32, [1, None])
        logits = model.model(hparams=self._hparams, X=passage, reuse=True)["logits"]
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(passage[:, 1:], logits[:, :-1])
        return passage, tf.reduce_sum(losses)
