"""The `gpt2run` command. Each subcommand is a module that imports what it needs when it runs."""

from typing import Any

import click

from gpt2run import __version__
from gpt2run.cli import bench, deploy, doctor, finetune, generate, gpus, plan, prepare, serve
from gpt2run.errors import UserError


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except UserError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Put a GPT-2 model behind a URL."""


for module in (serve, deploy, generate, prepare, finetune, doctor, bench, plan, gpus):
    main.add_command(module.command)
