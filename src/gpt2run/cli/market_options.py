"""The flags for prices and hardware that `plan` and `gpus` share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click


def market_options(function: Callable[..., None]) -> Callable[..., None]:
    file: dict[str, Any] = {"type": Path, "metavar": "FILE"}
    for option in (
        click.option("--json", "as_json", is_flag=True, help="Print JSON."),
        click.option("--hardware", **file, help="Your own machines, cards or speeds, in TOML."),
        click.option("--prices", **file, help="Your own or another region's prices, in TOML."),
        click.option("--spot", is_flag=True, help="Price GKE's GPU nodes as spot nodes."),
        click.option("--gpu", "gpus", multiple=True, metavar="CARD", help="Only this card, as l4."),
    ):
        function = option(function)
    return function
