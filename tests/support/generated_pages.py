"""Writes the reference pages that come from the code: `make docs`."""

import inspect
from typing import Literal, get_args, get_origin

import click

from gpt2run.cli import COMMANDS, main
from gpt2run.settings import Settings, flag, variable
from tests.support.server import ROOT

INTRODUCTION = """# Settings

<!-- Generated from src/gpt2run/settings.py by `make docs`. -->

Each setting is a flag of `gpt2run serve` and a variable; the flag wins. Under gunicorn's own
command, use the variables. A variable that is nearly a setting's name is refused as a misspelling.

| Flag | Variable | Default | Meaning |
|---|---|---|---|
"""


def settings_page():
    rows = []
    for name, field in Settings.model_fields.items():
        default = "" if field.default_factory or field.default in (None, ()) else field.default
        meaning = field.description
        if get_origin(field.annotation) is Literal:
            meaning = ", ".join(f"`{each}`" for each in get_args(field.annotation)) + ". " + meaning
        rows.append(
            f"| `{flag(name)}` | `{variable(name)}` | {str(default).lower()} | {meaning} |\n"
        )
    return INTRODUCTION + "".join(rows)


def commands_page():
    """Each command's own help. The flags of `serve` are the settings, which have their page."""
    parts = ["# Commands\n\n<!-- Generated from src/gpt2run/cli by `make docs`. -->\n"]
    for name in sorted(COMMANDS):
        command = main.get_command(None, name)
        context = click.Context(
            command, info_name=f"gpt2run {name}", terminal_width=100, show_default=True
        )
        body = f"```help\n{command.get_help(context)}\n```"
        if name == "serve":
            body = f"{inspect.cleandoc(command.help)} Its flags are [the settings](settings.md)."
        parts.append(f"## {name}\n\n{body}\n")
    return "\n".join(parts)


GENERATED = {
    ROOT / "docs/reference/settings.md": settings_page,
    ROOT / "docs/reference/commands.md": commands_page,
}

if __name__ == "__main__":
    for path, page in GENERATED.items():
        path.write_text(page())
