"""Sampling in stock TensorFlow ops, so that logits stay on the device. It mirrors sampler.cc."""

from gpt2run.host.tensorflow_import import Tensor, tf


def adjust(logits: Tensor, adjustments: Tensor) -> Tensor:
    """Applies [adjustments, (row, token, repetition penalty, addend)] to [rows, n_vocab]."""
    at = tf.cast(adjustments[:, :2], tf.int64)
    penalty, addend = tf.unstack(tf.cast(adjustments[:, 2:], tf.float32), 2, axis=1)
    old = tf.gather_nd(logits, at)
    new = tf.where(old > 0, old / penalty, old * penalty) + addend
    return tf.tensor_scatter_nd_update(logits, at, new)


def sample(logits: Tensor, draws: Tensor, ranks: Tensor) -> Tensor:
    """A token for each row of `logits` and of `draws` (temperature, top_k, top_p, min_p, uniform).

    Only the `len(ranks)` largest logits are sorted, which must reach as deep as any filter does.
    """
    columns = tf.unstack(tf.cast(draws, tf.float32), 5, axis=1)
    temperature, top_k, top_p, min_p, uniform = (column[:, None] for column in columns)
    depth, n_vocab = tf.shape(ranks)[0], tf.shape(logits)[1]
    top = tf.reduce_max(logits, axis=1, keepdims=True)
    weights = tf.exp((logits - top) / tf.where(temperature > 0, temperature, 1.0))

    ranked = tf.math.top_k(logits, depth).values
    filters = (top_k > 0) & (top_k < tf.cast(n_vocab, tf.float32))
    kth = tf.reduce_min(tf.where(ranks < top_k, ranked, top), axis=1, keepdims=True)
    weights = tf.where(filters & (logits < kth), 0.0, weights)

    ranked_weights = tf.exp((ranked - top) / tf.where(temperature > 0, temperature, 1.0))
    before = tf.cumsum(ranked_weights, axis=1, exclusive=True)
    wanted = top_p * tf.reduce_sum(weights, axis=1, keepdims=True)
    least = tf.reduce_min(tf.where(before < wanted, ranked, top), axis=1, keepdims=True)
    weights = tf.where(((top_p < 1) & (logits < least)) | (weights < min_p), 0.0, weights)

    # The last possible token whose share starts at or before the point. Asking it this way round
    # cannot pick a filtered token, however the sums are rounded.
    starts = tf.cumsum(weights, axis=1, exclusive=True)
    point = uniform * (starts[:, -1:] + weights[:, -1:])
    drawn = tf.reduce_max(tf.where((starts <= point) & (weights > 0), tf.range(n_vocab), 0), axis=1)
    return tf.where(temperature[:, 0] > 0, drawn, tf.argmax(logits, axis=1, output_type=tf.int32))
