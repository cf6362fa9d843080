"""Tables as plain text that fits a terminal."""

import io
import shutil
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpt2run.console.wording import printable


def width() -> int:
    return max(80, min(100, shutil.get_terminal_size((80, 24)).columns))


def table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> str:
    """The first `left` columns hold names, which fold if they must. The others are figures."""
    grid = Table(box=None, pad_edge=False, padding=(0, 1))
    for index, title in enumerate(header):
        name = index < left
        grid.add_column(
            title, justify="left" if name else "right", overflow="fold", no_wrap=not name
        )
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    out = io.StringIO()
    Console(file=out, width=width(), color_system=None, markup=False, emoji=False).print(grid)
    return "\n".join(line.rstrip() for line in out.getvalue().splitlines())
