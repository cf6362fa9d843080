"""`gpt2run generate`"""

import sys
from typing import Any

import click

from gpt2run.cli.options import MODEL_SETTINGS, options_from, settings_from
from gpt2run.console.wording import counted
from gpt2run.errors import UserError
from gpt2run.host.decoding import NotText, decode_text
from gpt2run.settings import Settings


@click.command("generate")
@click.argument("prefix", default="")
@click.option("--length", default="100", metavar="NUMBER", help="New tokens.  [default: 100]")
@click.option("--temperature", metavar="NUMBER", help="0 is greedy.  [default: 0.7]")
@click.option("--top-k", metavar="NUMBER", help="Keep the k likeliest tokens.")
@click.option("--top-p", metavar="NUMBER", help="Keep the likeliest tokens up to this mass.")
@click.option("--repetition-penalty", metavar="NUMBER", help="Above 1, repeats are less likely.")
@click.option("--truncate", help="End the text before this string.")
@click.option("--nsamples", metavar="NUMBER", help="Texts to write.  [default: 1]")
@click.option("--seed", metavar="NUMBER", help="The same seed gives the same text.")
@click.option("--include-prefix/--no-include-prefix", default=True, help="Print the prefix too.")
@options_from(Settings, *MODEL_SETTINGS)
def command(**flags: Any) -> None:
    """Continue PREFIX on the terminal, as /generate would. A PREFIX of - is standard input."""
    from gpt2run.client.channel import RunnerGone
    from gpt2run.client.errors import ApiError
    from gpt2run.client.request import GenerateRequest
    from gpt2run.engine.types import Refused
    from gpt2run.server.supervisor import Supervisor

    settings = settings_from(flags)
    if flags["prefix"] == "-":
        try:
            flags["prefix"] = decode_text(sys.stdin.buffer.read()).removesuffix("\n")
        except NotText as error:
            raise UserError(f"standard input: expected text, found {error}") from None
    try:
        asked = GenerateRequest.parse(flags)
        runner = Supervisor(
            settings.model_copy(update={"max_queue": asked.nsamples, "rate_limit": None})
        )
        try:
            runner.wait_until_warm()
            _print_texts(asked)
        finally:
            runner.stop()
    except (ApiError, Refused, RunnerGone) as error:
        raise UserError(str(error)) from None


def _print_texts(asked: Any) -> None:
    from gpt2run.client.generation import Generation
    from gpt2run.client.request import exchange_for
    from gpt2run.client.served_models import ServedModels

    exchange = exchange_for(asked, {}, ServedModels(None, frozenset()).get())
    reply = exchange.reply(Generation(exchange.order))
    if exchange.dropped:
        click.echo(
            f"The model saw all but the first {counted(exchange.dropped, 'token')}.", err=True
        )
    texts = f"\n{'=' * 20}\n".join(reply.get("texts", [reply["text"]]))
    click.echo(texts.encode(sys.stdout.encoding or "utf-8", "replace"))
