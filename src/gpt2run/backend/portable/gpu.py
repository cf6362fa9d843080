"""Sets up the card, which must happen before TensorFlow first touches it."""

import functools

from gpt2run.host.tensorflow_import import tf


@functools.cache
def configure(limit_bytes: int) -> None:
    """TensorFlow has one allocator for a card, and only the first options that it sees count.

    Tracing a function starts the eager context with its defaults, which take the whole card, so a
    session's own options would come too late.
    """
    card = tf.config.list_physical_devices("GPU")[0]
    tf.config.set_visible_devices(card, "GPU")
    limit = tf.config.LogicalDeviceConfiguration(memory_limit=limit_bytes // 2**20)
    tf.config.set_logical_device_configuration(card, [limit])
    # From Ampere on, float32 products would otherwise keep only ten bits.
    tf.config.experimental.enable_tensor_float_32_execution(False)
