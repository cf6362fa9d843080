"""`gpt2run generate`"""

import json
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from gpt2run.cli.options import options_from, sampling_options, settings_from
from gpt2run.console.wording import counted, excerpt
from gpt2run.errors import UserError
from gpt2run.host.decoding import NotText, decode_text
from gpt2run.host.folders import expand_home
from gpt2run.settings import Settings, settings_for
from gpt2run.text.items.formats import SEPARATOR, WHOLE_ITEM, format_of

LENGTH = 100


@click.command("generate")
@click.argument("prefix", default="")
@click.option("--prompt", help="Another way to give PREFIX.")
@click.option(
    "--length", metavar="NUMBER", help=f"New tokens.  [default: the template's, or {LENGTH}]"
)
@sampling_options
@click.option("--truncate", help="End the text before this string.")
@click.option("--stop", multiple=True, help="The same, and it can be repeated.")
@click.option("--bad-words", multiple=True, help="A word or phrase that never appears. Repeat it.")
@click.option("--regex", help="The new text matches this regular expression.")
@click.option("--response-format", metavar="JSON", help="As in the API, or a file that holds it.")
@click.option("--memory", help="Text that stays at the start of the context, and is not printed.")
@click.option("--context-shift", is_flag=True, help="Write on past the end of the context.")
@click.option("--finish-sentence", is_flag=True, help="After the length, end the sentence.")
@click.option("--nsamples", metavar="NUMBER", help="Texts to write.  [default: 1]")
@click.option("--seed", metavar="NUMBER", help="The same seed gives the same text.")
@click.option("--include-prefix/--no-include-prefix", default=True, help="Print the prefix too.")
@click.option("--field", multiple=True, metavar="NAME=VALUE", help="Set a field of the template.")
@click.option("--count", type=click.IntRange(1), metavar="NUMBER", help="Whole items to write.")
@click.option(
    "--unique",
    is_flag=False,
    flag_value=WHOLE_ITEM,
    metavar="[FIELD]",
    help="With --count, repeat no item, or no value of this field.",
)
@click.option("--out", metavar="FILE", help="With --count, a .csv, .jsonl or .txt file to add to.")
@options_from(Settings, *settings_for("generate"))
def command(
    field: tuple[str, ...], count: int | None, unique: str | None, out: str | None, **flags: Any
) -> None:
    """Continue PREFIX on the terminal, as /generate would. A PREFIX of - is standard input.

    With --count, write that many items, spread over the allowed values of the template's fields.
    """
    from gpt2run.bulk.write import write_items
    from gpt2run.library.own_runner import PATIENT, OwnRunner

    settings = settings_from(flags)
    path = expand_home(out) if out is not None else None
    _check_bulk_flags(count, unique, path, flags["nsamples"])
    fields, values = _request_fields(flags), _template_values(field)
    with closing(OwnRunner(settings.model_copy(update=PATIENT | {"max_length": None}))) as runner:
        if unknown := values.keys() - runner.template.fields.keys():
            names = ", ".join(runner.template.fields) or "none"
            raise UserError(f"--field: {min(unknown)} is not a template's field; there are {names}")
        fields = {"length": runner.template.length or LENGTH} | fields | values
        if count:
            write_items(runner, fields, count, unique, path, _print)
            return
        reply = runner.generate(fields)
    if dropped := reply.prefix_tokens_dropped:
        click.echo(f"The model saw all but the first {counted(dropped, 'token')}.", err=True)
    _print(f"\n{SEPARATOR}\n".join(reply.texts))


def _check_bulk_flags(
    count: int | None, unique: str | None, out: Path | None, nsamples: str | None
) -> None:
    if not count and (unique or out):
        raise UserError(f"{'--out' if out else '--unique'} needs --count, the items to write")
    if count and nsamples:
        raise UserError("give --count or --nsamples, not both")
    format_of(out)
    if out and not out.parent.is_dir():
        raise UserError(f"--out: there is no folder {out.parent}")


def _request_fields(flags: dict[str, Any]) -> dict[str, Any]:
    """Those that were given, checked before the model is loaded."""
    from gpt2run.client.errors import ApiError
    from gpt2run.dialects.generate import GenerateRequest

    fields: dict[str, Any] = {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in flags.items()
        if value or name == "include_prefix"
    }
    if "prompt" in fields:
        if "prefix" in fields:
            raise UserError("give PREFIX or --prompt, not both")
        fields["prefix"] = fields.pop("prompt")
    if fields.get("prefix") == "-":
        try:
            fields["prefix"] = decode_text(sys.stdin.buffer.read()).removesuffix("\n")
        except NotText as error:
            raise UserError(f"standard input: expected text, found {error}") from None
    if "response_format" in fields:
        fields["response_format"] = _json_or_file(fields["response_format"])
    try:
        asked = GenerateRequest.parse(fields)
    except ApiError as error:
        raise UserError(str(error)) from None
    return fields | ({"seed": asked.seed} if "seed" in fields else {})


def _json_or_file(given: str) -> Any:
    try:
        is_json = given.lstrip().startswith("{")
        return json.loads(given if is_json else expand_home(given).read_bytes())
    except OSError as error:
        raise UserError(f"--response-format: cannot read {given}: {error.strerror}") from None
    except ValueError as error:
        raise UserError(f"--response-format: is not JSON: {error}") from None


def _template_values(pairs: tuple[str, ...]) -> dict[str, str]:
    values: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not (name and equals):
            raise UserError(f"--field: should be NAME=VALUE; got {excerpt(pair)}")
        if values.setdefault(name, value) != value:
            raise UserError(f"--field: {name} is given twice")
    return values


def _print(text: str) -> None:
    click.echo(text.encode(sys.stdout.encoding or "utf-8", "replace"))
