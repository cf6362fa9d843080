"""Trains a LoRA adapter on every dense layer, for either architecture."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from gpt2run.backend.model import residual_stream
from gpt2run.backend.native.build import Kernels
from gpt2run.backend.reference import calibrate
from gpt2run.host.machine import return_freed_memory
from gpt2run.host.tensorflow_import import Tensor, tf
from gpt2run.models.bundle.layout import BLOCK
from gpt2run.models.bundle.writer import balanced_head
from gpt2run.models.formats.stored import Checkpoint
from gpt2run.training.examples import Example, Ids
from gpt2run.training.learners.base import TEMPERATURE, TOP_K, Arrays, Feeds, Learner
from gpt2run.training.learners.frozen import FloatProducts, Int8Products, Products
from gpt2run.training.learners.lora_operations import Inputs, LoraOperations
from gpt2run.training.runs.adapter_run import adapter_tensors

ROWS_AT_ONCE = 256  # Examples share a run up to this many tokens, which bounds its memory.
LOGIT_ROWS = 64  # The loss is taken in chunks of this many rows.
NEVER = -1e4  # This is the logit of an output that is no token.


class LoraLearner(Learner):
    """Without kernels, the frozen weights are float32."""

    def __init__(
        self, base: Checkpoint, kernels: Kernels | None, threads: int, on_gpu: bool = False
    ) -> None:
        # The kernels' own threads spin between products, so TensorFlow's get half of the cores.
        super().__init__(max(1, threads // 2) if kernels else threads, on_gpu)
        shape, placeholder = base.shape, tf.compat.v1.placeholder
        self._end_ids = [shape.end_id, *base.vocabulary.more_end_ids]
        self._dimensions = adapter_tensors(shape)
        self._sizes = [math.prod(each) for each in self._dimensions.values()]
        self._no_earlier = np.zeros((2 * shape.n_layer, shape.kv_heads, 0, shape.head_size), "f")
        self._products: Products = (
            Int8Products(kernels, threads) if kernels else FloatProducts(self.session)
        )
        with self.session.graph.as_default():
            gain, shift = self._add_output_layer(base)
            # One variable holds the whole adapter, so that the optimiser is a few large ops.
            self._flat = tf.Variable(tf.zeros([sum(self._sizes)]))
            parts = zip(self._dimensions.items(), tf.split(self._flat, self._sizes), strict=True)
            adapter = {name: tf.reshape(part, dimensions) for (name, dimensions), part in parts}
            self._inputs = Inputs(
                placeholder(tf.float32, [None, shape.n_embd]),
                placeholder(tf.int32, [None]),
                placeholder(tf.int32, [None]),
                placeholder(tf.float32, [2 * shape.n_layer, shape.kv_heads, None, shape.head_size]),
            )
            self._picked, self._targets = (placeholder(tf.int32, [None]) for _ in range(2))
            ops = LoraOperations(base, self._products, adapter, self._inputs)
            stream = residual_stream(ops, shape, lambda x: tf.gather(x, self._picked))
            hidden = ops.standardise(stream, gain, shift)
            loss, above = self._loss_in_chunks(hidden, with_gradient=True)
            measured, _ = self._loss_in_chunks(hidden, with_gradient=False)
            gradients = tf.gradients(hidden, [self._flat], above)
            self._learn({"adapter": self._flat}, gradients, loss, measured)
            self._next = tf.math.top_k(self._logits(hidden), TOP_K), tf.stack(ops.keys_and_values)
        # The tables only have rows looked up, and the server reads those as float16 too.
        self._tables = [base.read(n).astype("e") for n in ("wte", "wpe") if n in shape.tensors()]
        self.set_weights(self._first_weights())
        return_freed_memory()

    def weights(self) -> Arrays:
        return self.named(self.session.run(self._flat))

    def named(self, flat: np.ndarray) -> Arrays:
        parts = zip(self._dimensions.items(), np.split(flat, np.cumsum(self._sizes)), strict=False)
        return {name: part.reshape(dimensions) for (name, dimensions), part in parts}

    def set_weights(self, weights: Arrays) -> None:
        flat = np.concatenate([weights[name].ravel() for name in self._dimensions])
        self._assign({"adapter": self._flat}, {"adapter": flat})

    def samples(self, prompt_ids: list[int], length: int, count: int) -> list[list[int]]:
        chance, earlier = np.random.default_rng(self._steps), self._no_earlier
        texts, owners = [list(prompt_ids) for _ in range(count)], np.zeros(0, np.int32)
        going, fed = list(range(count)), 0
        while going and fed < len(prompt_ids) + length - 1:
            new = [np.array(texts[number][fed:], np.int32) for number in going]
            owners = np.append(owners, np.repeat(going, len(new[0])))
            last_rows = np.cumsum([len(each) for each in new]) - 1
            feeds = self._rows(new, fed) | {self._inputs.sequences: owners, self._picked: last_rows}
            (logits, ids), more = self.session.run(
                self._next, feeds | {self._inputs.earlier: earlier}
            )
            earlier, fed = np.concatenate([earlier, more], axis=2), fed + len(new[0])
            scores = logits / TEMPERATURE + chance.gumbel(size=logits.shape)
            for number, row_ids, row_scores in zip(going, ids, scores, strict=True):
                texts[number].append(int(row_ids[row_scores.argmax()]))
            going = [number for number in going if texts[number][-1] not in self._end_ids]
        return [text[len(prompt_ids) :] for text in texts]

    def _first_weights(self) -> Arrays:
        """As PEFT starts: A is random and B is zero, so the model is its base."""
        chance = np.random.default_rng(0)
        return {
            name: (chance.uniform(-1, 1, size) * name.endswith("a") / math.sqrt(size[1])).astype(
                "f"
            )
            for name, size in self._dimensions.items()
        }

    def _add_output_layer(self, base: Checkpoint) -> tuple[Tensor, Tensor]:
        """Balanced as a bundle's is, or int8 would ruin it. Returns its norm's gain and shift."""
        shape, head = base.shape, balanced_head(base, calibrate(base))
        # The last output is the logits' mean, which changes no probability.
        more = -shape.drawable % BLOCK
        weights = np.pad(head.pop("head/w").T[: shape.drawable], ((0, more), (0, 0))).T
        bias = np.pad(head["head/b"][: shape.drawable], (0, more), constant_values=NEVER)
        self._logits, self._back_from_logits = self._products.layer(weights, bias, rotated=False)
        return tf.constant(head["head_norm/g"]), tf.constant(head["head_norm/b"])

    def _loss_in_chunks(self, hidden: Tensor, with_gradient: bool) -> tuple[Tensor, Tensor]:
        """The summed loss, and its gradient for `hidden` if that is wanted."""
        hidden = tf.stop_gradient(hidden)

        def chunk(first: Tensor, total: Tensor, above: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            targets = self._targets[first : first + LOGIT_ROWS]
            places = tf.stack([tf.range(tf.size(targets)), targets], axis=1)
            shares = tf.nn.softmax(self._logits(hidden[first : first + LOGIT_ROWS]))
            right = tf.gather_nd(shares, places)
            if with_gradient:
                errors = tf.tensor_scatter_nd_update(shares, places, right - 1)
                above = tf.concat([above, self._back_from_logits(errors)], axis=0)
            return first + LOGIT_ROWS, total - tf.reduce_sum(tf.math.log(right + 1e-37)), above

        _, total, above = tf.while_loop(
            lambda first, *_: first < tf.size(self._targets),
            chunk,
            (tf.constant(0), tf.constant(0.0), hidden[:0]),
            (tf.TensorShape([]), tf.TensorShape([]), hidden.shape),
            parallel_iterations=1,
        )
        return total, above

    def _rows(self, sequences: Sequence[Ids], start: int) -> Feeds:
        positions = start + np.concatenate([np.arange(len(each)) for each in sequences])
        looked_up = zip(self._tables, (np.concatenate(sequences), positions), strict=False)
        embedded = sum(table[at].astype(np.float32) for table, at in looked_up)
        return {self._inputs.embedded: embedded, self._inputs.positions: positions}

    def _feeds(self, examples: Sequence[Example]) -> Iterator[Feeds]:
        parts: list[list[Example]] = [[]]
        for example in examples:
            if parts[-1] and sum(len(each.ids) for each in (*parts[-1], example)) > ROWS_AT_ONCE:
                parts.append([])
            parts[-1].append(example)
        for part in parts:
            fed, scored = [each.ids[:-1] for each in part], [each.scored[1:] for each in part]
            picked = np.flatnonzero(np.concatenate(scored))
            yield self._rows(fed, 0) | {
                self._inputs.sequences: np.repeat(range(len(fed)), [len(each) for each in fed]),
                self._inputs.earlier: self._no_earlier,
                self._picked: picked,
                self._targets: np.concatenate([each.ids[1:] for each in part])[picked],
            }
