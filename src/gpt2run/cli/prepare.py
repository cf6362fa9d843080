"""`gpt2run prepare`"""

from pathlib import Path
from typing import Any

import click

from gpt2run.cli.options import options_from, settings_from
from gpt2run.console.wording import size_text
from gpt2run.host.folders import expand_home
from gpt2run.settings import Settings


@click.command("prepare")
@click.argument("source")
@click.option(
    "--out", required=True, type=Path, metavar="DIR", help="A new folder, or a bundle to replace."
)
@click.option(
    "--precision",
    metavar="auto|int8|float16|float32",
    help="int8 is for a CPU and float16 for a GPU. auto is int8, or float32 if int8 would harm "
    "this model.  [default: auto]",
)
@options_from(Settings, "cache_dir")
def command(source: str, out: Path, **flags: Any) -> None:
    """Convert SOURCE into a bundle, which starts fast.

    SOURCE is a checkpoint folder, an archive or a hub name.
    """
    settings = settings_from(flags)

    from gpt2run.prepare import prepare

    manifest = prepare(source, expand_home(out), settings)
    quality = "" if manifest.kl is None else f", KL from float32 {manifest.kl:.4f}"
    click.echo(f"Wrote {out}: {manifest.precision}, {size_text(manifest.weights.bytes)}{quality}")
    click.echo(f"Source: {manifest.source}\nFingerprint: {manifest.fingerprint}")
