"""Plots, by matplotlib, which is an optional extra and not in the image."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gpt2run.errors import UserError


def can_plot() -> bool:
    return bool(importlib.util.find_spec("matplotlib"))


def require_plotting(path: Path) -> None:
    """Call this before the work that is to be plotted."""
    if not can_plot():
        raise UserError("plots need matplotlib: pip install matplotlib")
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"a plot's name must end in .png, .svg or .pdf; got {path}")


@contextmanager
def figure(path: Path, rows: int = 1, columns: int = 1) -> Iterator[Any]:
    """A grid of axes, saved when the block ends."""
    require_plotting(path)
    from matplotlib.figure import Figure

    canvas = Figure(figsize=(max(7, 4.8 * columns), 3.8 * rows), layout="constrained")
    grid = canvas.subplots(rows, columns, squeeze=False)
    for axes in grid.flat:
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    yield grid
    try:
        canvas.savefig(path, dpi=110)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
