"""`gpt2run bench`"""

from pathlib import Path
from typing import Any

import click

from gpt2run.host.logs import configure_logging

COUNT = click.IntRange(min=1)


class _Several(click.ParamType):  # type: ignore[type-arg]
    name = "n,n,..."

    def __init__(self, each: Any) -> None:
        self._each = each

    def convert(self, value: str, parameter: Any, context: Any) -> list[Any]:
        return [self._each.convert(part, parameter, context) for part in value.split(",")]


def _fields(context: Any, parameter: Any, pairs: tuple[str, ...]) -> dict[str, str]:
    fields: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals or name in fields:
            raise click.BadParameter(f"expected NAME=VALUE, once for each name; got {pair!r}")
        fields[name] = value
    return fields


@click.command("bench", context_settings={"show_default": True})
@click.argument("url")
@click.option(
    "--concurrency",
    type=_Several(click.IntRange(1, 1024)),
    help="Clients in a closed loop.  [default: 1,2,4,8,16, unless --rate is given]",
)
@click.option(
    "--rate",
    type=_Several(click.FloatRange(0.01, 10_000)),
    help="Requests a second in an open loop, with Poisson arrivals.",
)
@click.option("--seconds", default=10.0, type=click.FloatRange(0.1, 3600), help="At each level.")
@click.option(
    "--max-requests", default=10_000, type=click.IntRange(1, 10**6), help="At each level."
)
@click.option(
    "--prompt-tokens", default=6, type=click.IntRange(1, 8192), help="Tokens in each prompt."
)
@click.option("--tokens", "new_tokens", default=64, type=COUNT, help="New tokens in each request.")
@click.option(
    "--top-k", default=40, type=click.IntRange(min=0), help="Sent with each request. 0 is off."
)
@click.option("--deadline-ms", type=COUNT, help="Sent with each request; goodput counts by it.")
@click.option("--stream", is_flag=True, help="Stream, and report the time to the first token.")
@click.option("--model", default="", help="One of the server's models.")
@click.option(
    "--field",
    "fields",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_fields,
    help="A field of the model's template. By default each is drawn from its allowed values.",
)
@click.option("--api-key", default="", help="A bearer key, or a Cloud Run identity token.")
@click.option("--out", type=Path, metavar="FILE", help="Save the result as JSON, for `plan`.")
@click.option("--plot", type=Path, metavar="FILE", help="Save a plot. It needs matplotlib.")
def command(
    url: str,
    concurrency: list[int] | None,
    rate: list[float] | None,
    seconds: float,
    max_requests: int,
    api_key: str,
    out: Path | None,
    plot: Path | None,
    **workload: Any,
) -> None:
    """Load-test your gpt2run server at URL."""
    from rich.console import Console

    from gpt2run.console.plots import require_plotting
    from gpt2run.loadtest import report
    from gpt2run.loadtest.results import Workload, write_result
    from gpt2run.loadtest.sweep import Sweep, require_success, run_sweep
    from gpt2run.loadtest.traffic import Target

    configure_logging("text")
    if plot:
        require_plotting(plot)
    for path in filter(None, (out, plot)):
        if path.is_dir() or not path.parent.is_dir():
            raise click.BadParameter(f"{path} is no file in a folder that exists")
    levels = concurrency or ([] if rate else [1, 2, 4, 8, 16])
    sweep = Sweep(levels, rate or [], seconds, max_requests)
    result = run_sweep(Target(url, api_key.strip()), Workload(**workload), sweep)
    Console().print(report.table(result))
    if out:
        write_result(result, out)
    if plot:
        report.plot(result, plot)
    require_success(result)
