"""`gpt2run plan`"""

import json
from pathlib import Path
from typing import Any

import click

from gpt2run.cli.market_options import market_options
from gpt2run.cli.options import Number
from gpt2run.errors import UserError

KINDS = ("cloud-run-cpu", "cloud-run-l4", "gke", "gke-time-sharing", "gke-mps", "gke-mig")
FILE: dict[str, Any] = {"type": Path, "metavar": "FILE"}
TOKENS = 100
STANDARD_OUTPUT = Path("-")


@click.command("plan", context_settings={"show_default": True})
@click.option("--model", default="124M", help="A size, as 355M, or a model on this disk.")
@click.option("--load", metavar="N/PERIOD", help="The usual requests, as 300/day or 20/min.")
@click.option("--rps", type=Number(1e-6, 10**5), help="The same, in requests a second.")
@click.option("--spike", metavar="N/PERIOD", help="One burst a month on top, as 20000/2h.")
@click.option("--details", is_flag=True, help="Show every option, and why the others lost.")
@click.option(
    "--tokens",
    type=click.IntRange(min=1),
    help=f"New tokens in a request.  [default: the length in the model's template, or {TOKENS}]",
)
@click.option("--prompt-tokens", default=16, type=click.IntRange(min=1), help="Tokens in a prompt.")
@click.option("--p95", default=10.0, type=Number(0.001, 300), help="Seconds for a whole answer.")
@click.option("--busy-hours", default=24.0, type=Number(0.01, 24), help="Of load, in a day.")
@click.option("--bench", **FILE, multiple=True, help="A result of `gpt2run bench --out`.")
@click.option("--only", multiple=True, type=click.Choice(KINDS), help="Only this kind of option.")
@click.option("--concurrency", type=click.IntRange(1, 128), help="Only this batch size.")
@click.option("--clients", type=click.IntRange(2, 48), help="Only this many pods a shared card.")
@click.option(
    "--billing",
    type=click.Choice(["request", "instance"]),
    help="Only this way of paying for Cloud Run's CPUs.",
)
@market_options
@click.option("--manifest", **FILE, help="Write the first option's Knative manifest; - prints it.")
@click.option("--commands", **FILE, help="Write the commands that deploy it; - prints them.")
@click.option("--plot", **FILE, help="Plot cost against load. It needs matplotlib.")
@click.option("--force", is_flag=True, help="Replace those files if they exist.")
@click.option("--service", default="gpt2run", help="The service's name, in those files.")
@click.option("--image", default="IMAGE", help="Its image.")
@click.option("--account", default="ACCOUNT", help="What it runs as; on GKE, what its nodes do.")
@click.option("--zone", default="ZONE", help="Its GKE cluster's zone.")
def command(
    model: str,
    load: str | None,
    rps: float | None,
    spike: str | None,
    details: bool,
    tokens: int | None,
    prompt_tokens: int,
    p95: float,
    busy_hours: float,
    bench: tuple[Path, ...],
    only: tuple[Any, ...],
    concurrency: int | None,
    clients: int | None,
    billing: Any,
    gpus: tuple[str, ...],
    spot: bool,
    prices: Path | None,
    hardware: Path | None,
    as_json: bool,
    manifest: Path | None,
    commands: Path | None,
    plot: Path | None,
    force: bool,
    **names: str,
) -> None:
    """Say what to rent for a model and a load, what it costs, and how to deploy it."""
    from gpt2run.cloud.market.market import load_market
    from gpt2run.cloud.plan import answer, deployment, report
    from gpt2run.cloud.plan.calibrate import read_calibrations
    from gpt2run.cloud.plan.demand import Demand, Traffic
    from gpt2run.cloud.plan.latency import Lengths
    from gpt2run.cloud.plan.offers import OfferSearch
    from gpt2run.cloud.plan.search import make_plan
    from gpt2run.cloud.plan.sizes import find_model, source_to_deploy
    from gpt2run.console.plots import require_plotting

    if load is not None and rps is None:
        rps = Traffic.parse(load, "--load").busy_rps(busy_hours)
    elif load is not None or rps is None:
        raise click.UsageError("give the load once: as --load 300/day, or as --rps 2")
    burst = None if spike is None else Traffic.parse(spike, "--spike")
    if plot:
        require_plotting(plot)
    outputs = [path for path in (manifest, commands, plot) if path]
    _require_writable(outputs + [STANDARD_OUTPUT] * as_json, force)
    market, found = load_market(prices, hardware, spot), find_model(model)
    cards = [name for text in gpus for name in market.cards_called(text)]
    lengths = Lengths(prompt_tokens, tokens or found.length or TOKENS)
    calibrations = read_calibrations(bench, market, found.shape)
    search = OfferSearch(market, found, lengths, calibrations, concurrency, clients, billing)
    plan = make_plan(search, Demand(rps, lengths, p95, busy_hours, burst), only or KINDS, cards)

    writers = ((manifest, deployment.manifest_text), (commands, deployment.commands_text))
    source, named = source_to_deploy(model), deployment.Names(**names)
    texts = {path: write(plan.ranked[0], source, named) for path, write in writers if path}
    if as_json:
        click.echo(json.dumps(report.as_json(plan, source, named), indent=2))
    elif STANDARD_OUTPUT not in texts:
        click.echo(answer.as_text(plan, source, named, details))
    for path, text in texts.items():
        _write(path, text)
    if plot:
        report.plot(plan, plot)


def _require_writable(paths: list[Path], force: bool) -> None:
    if len({path.absolute() for path in paths}) < len(paths):
        raise UserError("two outputs go to the same place; give each a file of its own")
    for path in paths:
        if path == STANDARD_OUTPUT:
            continue
        try:
            if path.is_dir() or not path.parent.is_dir():
                raise UserError(f"{path} is no file in a folder that exists")
            if (path.exists() or path.is_symlink()) and not force:
                raise UserError(f"{path} exists; --force replaces it")
        except OSError as error:
            raise UserError(f"cannot write {path}: {error.strerror}") from None


def _write(path: Path, text: str) -> None:
    if path == STANDARD_OUTPUT:
        click.echo(text, nl=False)
        return
    try:
        path.write_text(text, encoding="utf-8", errors="surrogateescape")
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
