"""The flags that say how a CSV file's rows become texts."""

from collections.abc import Callable
from typing import Any

import click


def table_options(command: Callable[..., None]) -> Callable[..., None]:
    column = click.option(
        "--column",
        multiple=True,
        callback=_only_one,
        help="The column of a CSV file that holds the text.",
    )
    row_format = click.option(
        "--format",
        "row_format",
        help="How to join several columns, as in '{style}: {name}. {description}'.",
    )
    return column(row_format(command))


def _only_one(context: Any, parameter: Any, columns: tuple[str, ...]) -> str | None:
    if columns[1:]:
        joined = " | ".join(f"{{{name}}}" for name in columns)
        raise click.UsageError(
            f"--column was given {len(columns)} times; to join columns, use --format {joined!r}"
        )
    return columns[0] if columns else None
