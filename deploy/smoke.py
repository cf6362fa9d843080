"""Checks that a server holds a model and writes text. `--help` lists the options."""

import runpy
from pathlib import Path

runpy.run_path(str(Path(__file__).parents[1] / "src/gpt2run/cloud/deploy/smoke.py"), None, __name__)
