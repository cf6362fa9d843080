"""Imports TensorFlow quietly and as quickly as it allows: `from ... import tf`."""

import gc
import logging
from typing import Any

from gpt2run.host.logs import quieten_tensorflow

quieten_tensorflow()

# The import makes a million objects that all stay alive, so collecting among them only costs time.
gc.disable()
try:
    import tensorflow
finally:
    gc.freeze()
    gc.enable()

logging.getLogger("tensorflow").setLevel(logging.ERROR)

tf: Any = tensorflow
Tensor = Any


def session_config(threads: int, on_gpu: bool) -> Any:
    config = tf.compat.v1.ConfigProto(
        device_count={"GPU": int(on_gpu)},
        intra_op_parallelism_threads=threads,
        allow_soft_placement=on_gpu,  # for the few ops on shapes that have no GPU kernel
        # On a CPU, ops run on the calling thread. A GPU's graph has two executors and cannot, and
        # in a pool that sessions shared, compiling one model would stop the others' steps.
        inter_op_parallelism_threads=2 if on_gpu else -1,
        use_per_session_threads=on_gpu,
    )
    # Rewriting a graph takes longer than a cold start or a short training can spare.
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    return config
