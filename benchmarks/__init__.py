"""Measurements through the real server. Run each from the root: `python -m benchmarks.NAME`."""

import os

# No benchmark reads a bucket, so a Google client in this process or a child must not look for one.
os.environ.setdefault("NO_GCE_CHECK", "true")
os.environ.setdefault("STORAGE_EMULATOR_HOST", "http://127.0.0.1:9")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
