"""`gpt2run finetune`"""

import shlex
from pathlib import Path
from typing import Any

import click

from gpt2run.cli.options import options_from, settings_from
from gpt2run.host.folders import expand_home
from gpt2run.settings import Settings

COUNT = click.IntRange(min=1)


@click.command("finetune", context_settings={"show_default": True})
@click.argument("text", type=Path)
@click.option(
    "--out", required=True, type=Path, metavar="DIR", help="A new folder, or a run to resume."
)
@click.option("--model", "source", default="124M", help="The source to start from.")
@click.option("--steps", default=1000, type=COUNT, help="The step to stop at.")
@click.option("--learning-rate", default=1e-4, type=click.FloatRange(0, min_open=True))
@click.option("--batch-size", default=1, type=COUNT, help="Passages in a batch.")
@click.option("--accumulate", default=1, type=COUNT, help="Batches in a step.")
@click.option("--window", default=1024, type=click.IntRange(2, 1024), help="Tokens in a passage.")
@click.option("--save-every", default=100, type=COUNT, help="Steps between saves.")
@click.option(
    "--column", "columns", multiple=True, help="The column of a CSV file that holds the text."
)
@options_from(Settings, "cache_dir")
def command(text: Path, out: Path, source: str, columns: tuple[str, ...], **flags: Any) -> None:
    """Fine-tune on TEXT with gpt-2-simple.

    TEXT is a text file, a CSV file with a header and a text a row, gpt-2-simple's .npz, or a
    folder of them. Ctrl-C saves, and the same command resumes.
    """
    from gpt2run.training.corpus import read_corpus

    settings = settings_from(flags)
    if len(columns) > 1:
        raise click.UsageError(f"--column was given {len(columns)} times; name one column")
    corpus = read_corpus(text, *columns)

    from gpt2run.training.finetune import Training, finetune

    training = Training(**flags)
    step = finetune(corpus, source, expand_home(out), training, settings.cache_dir)
    if step < training.steps:
        click.echo(f"Stopped before step {training.steps}. The same command resumes.")
    click.echo(
        f"{out} holds step {step}. To serve it: gpt2run serve --model {shlex.quote(str(out))}"
    )
