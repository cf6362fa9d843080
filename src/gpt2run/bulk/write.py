"""One run: from a loaded model to items in a file or on standard output."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from gpt2run.bulk.item_file import ItemFile
from gpt2run.bulk.items import Recipe, make_items
from gpt2run.console.progress import progress
from gpt2run.console.wording import counted
from gpt2run.library.own_runner import OwnRunner
from gpt2run.text.items.formats import format_of

log = logging.getLogger(__name__)


def write_items(
    runner: OwnRunner,
    fields: Mapping[str, Any],
    count: int,
    unique: str | None,
    out: Path | None,
    show: Callable[[str], None],
) -> None:
    """Adds `count` items to `out`. Without one, `show` is given their text."""
    recipe = Recipe(runner.template, fields)
    format = format_of(out, recipe.columns)
    with ExitStack() as stack:
        file = stack.enter_context(closing(ItemFile(out, format))) if out else None
        rows, added = file.rows if file else [], 0
        items = make_items(runner.generate, runner.max_batch, recipe, format, rows, count, unique)
        stack.enter_context(closing(items))
        if not file:  # a bar would be drawn among the items
            for row in items:
                show(format.spell(row).removesuffix("\n"))
            return
        try:
            with progress(f"Writing {counted(count, 'item')} to {out}", count) as advance:
                for row in items:
                    file.add(row)
                    added += 1
                    advance(1)
        finally:
            log.info("Added %s, so %s has %d", counted(added, "item"), out, len(rows) + added)
