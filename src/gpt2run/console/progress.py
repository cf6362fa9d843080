"""A progress bar on a terminal, and one log line anywhere else."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)

Advance = Callable[[float], None]


@contextmanager
def progress(description: str, total: float) -> Iterator[Advance]:
    if not sys.stderr.isatty():
        log.info("%s", description)
        yield lambda amount: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(escape(description), total=total)
        yield lambda amount: bar.advance(task, amount)
        bar.update(task, completed=total)
