"""What a service needs of its project: APIs, two accounts, its keys, and what it may read."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from secrets import token_hex

from gpt2run.cloud.deploy.failures import DENIED, GcloudFailed
from gpt2run.cloud.deploy.gcloud import ANY_FAILURE, Gcloud, say
from gpt2run.cloud.deploy.live import Secret
from gpt2run.cloud.service.cloud_run import SERVE_ACCOUNT, account_address
from gpt2run.settings import variable

BUILD_ACCOUNT, BUILD_ROLE = "gpt2run-build", "roles/run.builder"
SECRETS_API = "secretmanager.googleapis.com"

Words = list[str]


def apis_for(builds: bool, stores_keys: bool) -> list[str]:
    names = ["run", "iam"]
    if builds:
        names += ["artifactregistry", "cloudbuild"]
    return [f"{name}.googleapis.com" for name in names] + ([SECRETS_API] if stores_keys else [])


def keys_secret(service: str) -> str:
    return f"{service}-api-keys"


def link_secret(service: str) -> str:
    return f"{service}-link-key"


def enable(gcloud: Gcloud, apis: Sequence[str]) -> None:
    """An account that may not even list them relies on an owner having turned them on."""
    listed = gcloud.run(
        "services", "list", "--enabled", "--format=value(config.name)", unless=DENIED
    )
    if listed is not None and (missing := [api for api in apis if api not in listed.split()]):
        gcloud.change_project("services", "enable", *missing)


def make_account(gcloud: Gcloud, name: str, unless: str = "already exists") -> None:
    address = account_address(name, gcloud.project)
    if gcloud.run("iam", "service-accounts", "describe", address, unless=ANY_FAILURE) is None:
        gcloud.change_project("iam", "service-accounts", "create", name, unless=unless)


def make_builder(gcloud: Gcloud) -> str | None:
    """The account that builds. In a recent organisation, the default one has no role to do so.

    None leaves it to that one, for a user who may not give roles.
    """
    address = account_address(BUILD_ACCOUNT, gcloud.project)
    policy = gcloud.run(
        "projects", "get-iam-policy", gcloud.project, "--format=json", unless=DENIED
    )
    if policy is None:
        return None
    for binding in json.loads(policy or "{}").get("bindings", []):
        if binding["role"] == BUILD_ROLE and f"serviceAccount:{address}" in binding["members"]:
            return address
    make_account(gcloud, BUILD_ACCOUNT, unless=f"already exists|{DENIED}")
    granted = gcloud.change_project(*_let_build(gcloud.project), unless=DENIED)
    return None if granted is None else address


def store_keys(gcloud: Gcloud, keys: Iterable[str]) -> Secret:
    """A revision names its own version of the secret, so a rollback restores its keys."""
    name = keys_secret(gcloud.service)
    gcloud.run("secrets", "create", name, unless="already exists")
    version = gcloud.run(*_add_version(name), "--format=value(name)", secret=",".join(keys))
    return name, (version or "").rpartition("/")[2]


def make_link_key(gcloud: Gcloud, account: str) -> Secret | None:
    """One that is there already stays, even from a service that was deleted, so links outlive that.

    None is for a user who may not use Secret Manager. The site then works without links.
    """
    name, words = link_secret(gcloud.service), _create_link_key(gcloud.service)
    try:
        enable(gcloud, [SECRETS_API])
        gcloud.run(*words, secret=token_hex(32), unless="already exists")
        gcloud.change_project(*next(grants(account, [name], [])))
    except GcloudFailed as failure:
        if not re.search(DENIED, failure.said):
            raise
        say("Items get no links until it is deployed by someone who may use Secret Manager.")
        return None
    return name, "latest"


def _create_link_key(service: str) -> Words:
    return ["secrets", "create", link_secret(service), "--data-file=-"]


def grants(account: str, secrets: Iterable[str], places: Iterable[str]) -> Iterator[Words]:
    """The commands that let an account read these secrets, and the buckets that `places` name."""
    member = f"--member=serviceAccount:{account}"
    for name in sorted(set(secrets)):
        role = "--role=roles/secretmanager.secretAccessor"
        yield ["secrets", "add-iam-policy-binding", name, member, role]
    for bucket in sorted(set(re.findall(r"gs://[\w.-]+", " ".join(places)))):
        role = "--role=roles/storage.objectViewer"
        yield ["storage", "buckets", "add-iam-policy-binding", bucket, member, role]


def first_commands(
    gcloud: Gcloud, account: str, builds: bool, stores_keys: bool, signs_links: bool
) -> Iterator[str]:
    """What the functions above do in a new project, for a shell."""
    project, secret = gcloud.project or "PROJECT", keys_secret(gcloud.service)
    yield gcloud.shown("services", "enable", *apis_for(builds, stores_keys or signs_links))
    if account == account_address(SERVE_ACCOUNT, project):
        yield gcloud.shown("iam", "service-accounts", "create", SERVE_ACCOUNT)
    if builds:
        yield gcloud.shown("iam", "service-accounts", "create", BUILD_ACCOUNT)
        yield gcloud.shown(*_let_build(project))
    if stores_keys:
        yield gcloud.shown("secrets", "create", secret)
        yield f'printf %s "${variable("api_keys")}" | {gcloud.shown(*_add_version(secret))}'
    if signs_links:
        yield f"openssl rand -hex 32 | {gcloud.shown(*_create_link_key(gcloud.service))}"


def _let_build(project: str) -> Words:
    member = f"--member=serviceAccount:{account_address(BUILD_ACCOUNT, project)}"
    role = [f"--role={BUILD_ROLE}", "--condition=None"]
    return ["projects", "add-iam-policy-binding", project, member, *role]


def _add_version(secret: str) -> Words:
    return ["secrets", "versions", "add", secret, "--data-file=-"]
