"""A rollout in words, for the owner to read before anything is spent."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from gpt2run.cloud.deploy.bill import summary
from gpt2run.cloud.deploy.rollout import Rollout
from gpt2run.cloud.market.market import load_market
from gpt2run.console.wording import counted, paragraph, printable
from gpt2run.settings import flag


def overview(rollout: Rollout, shown_settings: Sequence[str]) -> str:
    """The live service's other variables may be secrets."""
    gcloud, choices, new = rollout.gcloud, rollout.choices, not rollout.before.url
    kept = "private" if new else "as it is now"
    access = {True: "public", False: "private", None: kept}[choices.public]
    settings = rollout.before.settings | {**rollout.service.settings}
    shown = [f"{flag(name)}={settings[name]}" for name in shown_settings if name in settings]
    keys = len(choices.settings.api_keys)
    place = ", ".join(filter(None, (gcloud.project, gcloud.region)))
    models = (
        f"{name}, from {rollout.sources[name]}{', with a template' * bool(template)}"
        for name, template in rollout.templates.items()
    )
    rows = [
        ("Service", f"{gcloud.service} in {place}"),
        ("Models", "; ".join(models)),
        ("Access", access + f", with {counted(keys, 'key')}" * bool(keys)),
        ("Settings", " ".join(shown)),
        *summary(rollout.service, load_market()),
    ]
    return "\n".join(
        f"{title:10}"
        + f"\n{'':10}".join(textwrap.wrap(printable(text), 70, break_on_hyphens=False))
        for title, text in rows
    )


def with_commands(rollout: Rollout, shown_settings: Sequence[str]) -> str:
    script = "\n".join(rollout.script())
    advice = "You need the Google Cloud CLI, logged in to a project that has billing. "
    advice += "NUMBER is that project's number. " * ("NUMBER-compute" in script)
    advice += f"To deploy it{' from this folder' * (rollout.folder == Path())}:"
    return f"{overview(rollout, shown_settings)}\n\n{paragraph(advice)}\n{script}"
