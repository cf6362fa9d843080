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
