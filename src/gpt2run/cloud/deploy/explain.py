"""A rollout in words, for the owner to read before anything is spent, and after."""

import json
import shlex
import textwrap
from collections.abc import Iterator
from pathlib import Path

from gpt2run.client.served_models import public_length
from gpt2run.cloud.deploy import project, spend_cap
from gpt2run.cloud.deploy.bill import summary
from gpt2run.cloud.deploy.caller import TOKEN_HEADER
from gpt2run.cloud.deploy.rollout import Outcome, Rollout
from gpt2run.cloud.market.market import load_market
from gpt2run.console.wording import counted, paragraph, printable
from gpt2run.settings import flag, settings_for, variable


def overview(rollout: Rollout) -> str:
    """It shows only the settings that `deploy` takes, since the service's others may be secret."""
    gcloud, choices, settings = rollout.gcloud, rollout.choices, rollout.service.settings
    access = "public" if choices.is_public(rollout.before) else "private"
    if keys := choices.settings.api_keys:
        access += f", with {counted(len(keys), 'key')}"
    elif rollout.before.has_keys:
        access += ", with the keys that it has"
    if settings.get("public_limits") == "1" and (rules := rollout.contents.rules.values()):
        longest = max(public_length(each.template) for each in rules)
        settings = {"max_length": str(longest), **settings}  # The server works this out too.
    names = [name for name in settings_for("deploy") if name in settings]
    shown = [f"{flag(name)}={settings[name]}" for name in names]
    place = ", ".join(filter(None, (gcloud.project, gcloud.region)))
    rows = [
        ("Service", f"{gcloud.service} in {place}"),
        ("Image", "" if rollout.folder else rollout.service.image),
        ("Models", "; ".join(_models(rollout))),
        ("Access", access),
        ("Runs as", rollout.account),
        ("Settings", " ".join(shown)),
        *summary(rollout.service, load_market()),
    ]
    if choices.spend_cap:
        rows.append(("Spend cap", f"${choices.spend_cap:,.2f}. {spend_cap.COVERS}"))
    return "\n".join(
        f"{title:10}"
        + f"\n{'':10}".join(textwrap.wrap(printable(text), 70, break_on_hyphens=False))
        for title, text in rows
        if text
    )


def _models(rollout: Rollout) -> Iterator[str]:
    for name, bundle in rollout.contents.bundles.items():
        words, rules = f"{name}, from {bundle.source}", rollout.contents.rules[name]
        if rules.template:
            words += ", with the given template" if rules.is_given else ", with its own template"
        if rules.template and rules.template.banned:
            words += f" and {counted(len(rules.template.banned), 'ban')}"
        yield words


def with_commands(rollout: Rollout) -> str:
    script = "\n".join(rollout.script())
    advice = ["You need the Google Cloud CLI, logged in to a project that has billing."]
    if not rollout.gcloud.project:
        advice.append("PROJECT is that project's ID.")
    if rollout.choices.spend_cap:
        advice.append("gcloud cannot make the spend cap, so these commands leave it out.")
    advice.append("A new account or role takes about two minutes to hold.")
    place = " from this folder" if rollout.folder == Path() else ""
    advice.append(f"To deploy it{place} as a new service:")
    return f"{overview(rollout)}\n\n{paragraph(' '.join(advice))}\n{script}"


def next_steps(rollout: Rollout, outcome: Outcome) -> Iterator[str]:
    live, is_public = outcome.live, rollout.choices.is_public(rollout.before)
    is_live = all(model.is_live for model in outcome.models[:1])
    curl = f"curl {shlex.quote(live.url + ('/generate' if is_live else '/items/random'))}"
    if not is_public:
        curl += f' -H "{TOKEN_HEADER}: Bearer $(gcloud auth print-identity-token)"'
    if live.has_keys:
        curl += ' -H "Authorization: Bearer $KEY"'
    fields = next((model.example for model in outcome.models), {}) | {"length": 50}
    access = "open to anyone with a key" if live.has_keys else "open to anyone"
    if outcome.unchecked:
        yield f"Cloud Run says that it started. It wrote no text here, as {outcome.unchecked}."
    elif outcome.text is None:
        yield "It serves this model, and was too busy to write a text."
    else:
        yield f"It serves this model, and {'wrote' if is_live else 'showed'}: {outcome.text!a}"
    yield f"\n{live.url}  ({access if is_public else 'private; --public opens it'})"
    body = f" -d {shlex.quote(json.dumps(fields))}" if is_live else ""
    yield f"\nTo call it:\n  {curl}{body}"
    if rollout.before.revision:
        yield f"To roll back:\n  {rollout.rollback(rollout.before.revision)}"
    else:
        yield f"To roll a later deployment back:\n  {rollout.rollback('REVISION')}"
    yield "\n  ".join(["To take it all down:", *_removals(rollout, outcome)])


def _removals(rollout: Rollout, outcome: Outcome) -> Iterator[str]:
    gcloud, name = rollout.gcloud, rollout.gcloud.service
    yield gcloud.shown("run", "services", "delete", name)
    if rollout.folder:
        registry = f"{gcloud.region}-docker.pkg.dev/{gcloud.project.replace(':', '/')}"
        image = f"{registry}/cloud-run-source-deploy/{name}"
        yield gcloud.shown("artifacts", "docker", "images", "delete", image, "--delete-tags")
        uploads = f"gs://run-sources-*-{gcloud.region}/services/{name}"
        yield gcloud.shown("storage", "rm", "--recursive", uploads)
    if (secret := outcome.live.keys_secret) and secret[0] == project.keys_secret(name):
        yield gcloud.shown("secrets", "delete", secret[0])
    secret = outcome.live.secrets.get(variable("link_key"))
    if secret and secret[0] == project.link_secret(name):
        yield gcloud.shown("secrets", "delete", secret[0]) + "  # No link then opens again."
