"""Imports TensorFlow quietly and as quickly as it allows: `from ... import tf`."""

import gc
import logging
import os
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# oneDNN prints a notice that no level hides, and keeps a plan for every shape that it has seen.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

# The import makes a million objects that all stay alive, so collecting among them only costs time.
gc.disable()
try:
    import tensorflow
finally:
    gc.freeze()
    gc.enable()

logging.getLogger("tensorflow").setLevel(logging.ERROR)

tf: Any = tensorflow
