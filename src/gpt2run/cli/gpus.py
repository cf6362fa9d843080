"""`gpt2run gpus`"""

import json
from pathlib import Path

import click

from gpt2run.cli.market_options import market_options


@click.command("gpus")
@click.argument("exports", nargs=-1, type=Path, metavar="[FILE]...")
@click.option(
    "--clients",
    type=click.IntRange(1, 48),
    help="Pods that each shared card or slice is set up for, so that empty seats show as idle.",
)
@market_options
def command(
    exports: tuple[Path, ...],
    clients: int | None,
    gpus: tuple[str, ...],
    spot: bool,
    prices: Path | None,
    hardware: Path | None,
    as_json: bool,
) -> None:
    """Price GPUs and their MIG slices, or account for their use.

    Each FILE is one node's saved dcgm-exporter output.
    """
    from gpt2run.cloud.gpus import gpu_report
    from gpt2run.cloud.gpus.exporter import read_exports
    from gpt2run.cloud.gpus.usage import account
    from gpt2run.cloud.market.market import load_market
    from gpt2run.errors import UserError

    market = load_market(prices, hardware, spot)
    names = list(dict.fromkeys(name for text in gpus for name in market.cards_called(text)))
    if exports:
        seen = [c for c in read_exports(exports) if not names or market.card_of(c.name) in names]
        if not seen:
            raise UserError(f"the files have no card of the type {' or '.join(names)}")
        report = gpu_report.usage_json([account(card, market, clients) for card in seen], market)
        as_text = gpu_report.usage_text
    elif clients:
        raise click.UsageError("--clients needs a file of dcgm-exporter's output")
    else:
        report, as_text = gpu_report.prices_json(market, names), gpu_report.prices_text
    click.echo(json.dumps(report, indent=2) if as_json else as_text(report, market))
