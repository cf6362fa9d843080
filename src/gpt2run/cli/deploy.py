"""`gpt2run deploy`"""

import re
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click

from gpt2run.cli.options import Number, options_from, settings_from
from gpt2run.cloud.service.spec import SERVICE_NAME
from gpt2run.console.wording import excerpt, paragraph
from gpt2run.errors import UserError
from gpt2run.host.decoding import NotText, decode_text
from gpt2run.host.folders import expand_home, scratch_folder, staged
from gpt2run.settings import Settings, settings_for

if TYPE_CHECKING:
    from gpt2run.cloud.deploy.choices import Choices
    from gpt2run.cloud.deploy.gcloud import Gcloud
    from gpt2run.cloud.deploy.live import LiveService
    from gpt2run.cloud.deploy.rollout import Rollout

SETTINGS = settings_for("deploy")


class _Pattern(click.ParamType):  # type: ignore[type-arg]
    def __init__(self, name: str, pattern: str, example: str) -> None:
        self.name, self._pattern, self._example = name, pattern, example

    def convert(self, value: str, parameter: Any, context: Any) -> str:
        if not re.fullmatch(self._pattern, value):
            self.fail(f"expected {self._example}; got {excerpt(value)}", parameter, context)
        return value


@click.command("deploy")
@click.argument("sources", nargs=-1, metavar="[SOURCE]...")
@click.option(
    "--image",
    type=_Pattern("image", r"\w[\w./:@-]*", "an image's address, as HOST/PROJECT/REPO/NAME:TAG"),
    help="Deploy this image, and build none. SOURCE then says what it holds, or what to download.",
)
@click.option(
    "--service",
    default="gpt2run",
    show_default=True,
    type=_Pattern("name", SERVICE_NAME, "lower-case letters, digits and -"),
    help="The service to make or update.",
)
@click.option(
    "--region",
    default="us-central1",
    show_default=True,
    type=_Pattern("region", r"[a-z]+-[a-z]+[0-9]+", "a region, as us-central1"),
    help="Where it runs.",
)
@click.option(
    "--project",
    type=_Pattern("id", r"[a-z][a-z0-9.:-]+", "a project's ID, as my-project"),
    help="By default gcloud's own.",
)
@click.option(
    "--public/--private",
    default=None,
    help="Open it to anyone, with limits on length, rate and instances. A new service is private.",
)
@click.option("--gpu/--no-gpu", default=None, help="Run on an L4. A new service has none.")
@click.option("--cpu", type=click.IntRange(1, 8), help="vCPUs. By default 2, or 4 with a GPU.")
@click.option(
    "--memory", type=click.IntRange(1, 32), metavar="GIB", help="By default what the models need."
)
@click.option(
    "--billing",
    type=click.Choice(["request", "instance"]),
    help="By request, the default, a quiet site costs cents. By instance, the bill has a ceiling.",
)
@click.option(
    "--max-instances",
    type=click.IntRange(1, 1000),
    help="By default 3, or 1 if it is public or has a GPU.",
)
@click.option(
    "--scale-at",
    type=Number(0.01, 1000),
    help="Add an instance when each has this many requests on average. By default a full batch.",
)
@click.option(
    "--spend-cap",
    type=Number(0.01, 10**9),
    metavar="USD",
    help="Have Google pause the project's Cloud Run services once they cost this much in a month.",
)
@click.option("--account", help="The service account to run as. By default one with no roles.")
@click.option(
    "--drop-rules", is_flag=True, help="Allow a model's template to forbid less than now."
)
@click.option(
    "--api-keys-file",
    type=click.File("rb"),
    help="Bearer keys, one a line, for Secret Manager. GPT2RUN_API_KEYS is taken too.",
)
@click.option(
    "--out", type=Path, metavar="DIR", help="Only write the folder, and print the command."
)
@click.option("--dry-run", is_flag=True, help="Only print what would be done for a new service.")
@click.option("--yes", is_flag=True, help="Do not ask before spending anything.")
@options_from(Settings, *SETTINGS)
def command(
    sources: tuple[str, ...],
    service: str,
    region: str,
    project: str | None,
    api_keys_file: IO[bytes] | None,
    out: Path | None,
    dry_run: bool,
    yes: bool,
    **flags: Any,
) -> None:
    """Put a model behind a URL on Cloud Run.

    SOURCE is a checkpoint folder, an archive, a bundle, a gs:// URL or a hub name. For several,
    give each as NAME=SOURCE. Running it again updates the service, and keeps what you do not name.
    With neither a SOURCE nor an image, it changes only the service's settings.
    """
    from gpt2run.cloud.deploy import explain
    from gpt2run.cloud.deploy import folder as source_folder
    from gpt2run.cloud.deploy.choices import Choices
    from gpt2run.cloud.deploy.gcloud import Gcloud
    from gpt2run.cloud.deploy.live import LiveService

    if api_keys_file:
        flags["api_keys"] = _read_keys(api_keys_file)
    settings = settings_from(flags)
    given = frozenset(settings.model_fields_set & {*SETTINGS})
    choices = Choices(service, settings, given, **flags)
    gcloud, live = Gcloud(service, region, project or ""), LiveService()
    if not sources or choices.image:
        _require_nothing_to_build(choices, out)
    if not (out or dry_run):
        gcloud.require_usable()
        live = LiveService.find(gcloud)
    if not (sources or choices.image or live.image):
        raise click.UsageError("give a SOURCE or an --image, unless you update a live service")

    if out and not dry_run:
        with staged(expand_home(out), source_folder.require_replaceable) as stage:
            rollout = _prepare(sources, choices, gcloud, live, stage)
            inside = explain.with_commands(replace(rollout, folder=Path()))
            (stage / source_folder.README).write_text(f"{inside}\n", encoding="utf-8")
        click.echo(explain.with_commands(replace(rollout, folder=expand_home(out).absolute())))
        return
    with scratch_folder(settings.cache_dir) as folder:
        rollout = _prepare(sources, choices, gcloud, live, folder)
        if dry_run:
            shown = rollout.folder and (out or Path("FOLDER"))
            click.echo(explain.with_commands(replace(rollout, folder=shown)))
            return
        click.echo(explain.overview(rollout))
        rollout = _agreed(rollout, yes)
        for line in explain.next_steps(rollout, rollout.run()):
            click.echo(line)


def _require_nothing_to_build(choices: "Choices", out: Path | None) -> None:
    if choices.settings.template:
        raise click.UsageError(
            "--template goes into an image that is built here, from a SOURCE and with no --image. "
            "For an image of your own, put template.toml in the model's folder."
        )
    if out:
        raise click.UsageError(
            "--out writes a folder to build, so it needs a SOURCE and no --image"
        )


def _agreed(rollout: "Rollout", yes: bool) -> "Rollout":
    """A public service is offered a spend cap, once its owner has agreed to deploy it."""
    from gpt2run.cloud.deploy.spend_cap import COVERS

    try:
        if not (yes or click.confirm("Deploy it?")):
            raise UserError("nothing was deployed")
        if not rollout.choices.public or rollout.choices.spend_cap:
            return rollout
        offer = f"Strangers can run up its bill. With a spend cap (--spend-cap USD), {COVERS}."
        click.echo(paragraph(offer))
        if yes:
            return rollout
        question = "The cap in US dollars a month, or 0 to set none"
        dollars = click.prompt(question, type=Number(0, 10**9))
    except click.Abort:
        raise UserError("nothing was deployed; in a script, pass --yes") from None
    return replace(rollout, choices=replace(rollout.choices, spend_cap=dollars))


def _read_keys(file: IO[bytes]) -> str:
    try:
        keys = decode_text(file.read())
    except NotText as error:
        raise UserError(f"{file.name}: expected keys, one a line, found {error}") from None
    if not keys.strip():
        raise UserError(f"{file.name} is empty; it should hold at least one key")
    return keys


def _prepare(
    sources: tuple[str, ...],
    choices: "Choices",
    gcloud: "Gcloud",
    live: "LiveService",
    folder: Path,
) -> "Rollout":
    """All that can be refused without converting a model is refused first."""
    from gpt2run.cloud.deploy.contents import prepare_contents
    from gpt2run.cloud.deploy.folder import BUNDLES, write_folder
    from gpt2run.cloud.deploy.kept_rules import kept_rules
    from gpt2run.cloud.deploy.rollout import Rollout
    from gpt2run.cloud.market.market import load_market
    from gpt2run.constraints.rules import given_templates
    from gpt2run.models.sources.resolve import in_bucket, named_sources

    settings, named = choices.settings, named_sources(sources) if sources else {}
    given, builds = given_templates(settings.template, named), bool(named and not choices.image)
    downloaded = not builds and any(map(in_bucket, named.values()))
    if downloaded and not all(map(in_bucket, named.values())):
        raise UserError("with --image, the models are either all in the image or all in buckets")
    gpu, regions = choices.uses_gpu(live), load_market().hardware.cloud_run.l4_regions
    if gpu and gcloud.region not in regions:
        raise UserError(f"Cloud Run has no L4 in {gcloud.region}; use one of {', '.join(regions)}")
    if gpu != live.gpu and not (named or choices.image):
        raise UserError("a GPU and a CPU need different images, so give a SOURCE or an --image")
    if settings.precision in ("float32", "float16") and not named:
        raise UserError("--precision says how a model is converted, so give its SOURCE too")
    # A template for every model says what the rules are to be.
    kept = {} if None in given and live.baked != "settings" else kept_rules(gcloud, live, choices)
    if builds:
        write_folder(folder, named, settings.template, gpu)
    contents = prepare_contents(folder / BUNDLES, named, settings, gpu, given, kept, downloaded)
    service = choices.service(live, contents)
    return Rollout(gcloud, choices, service, live, contents, folder if builds else None, kept)
