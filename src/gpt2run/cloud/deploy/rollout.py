"""One deployment: its gcloud commands, which are printed or run, and the check of the result."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from gpt2run.cloud.deploy import project, smoke
from gpt2run.cloud.deploy.caller import Caller, Model, NoAccess, record_of
from gpt2run.cloud.deploy.choices import Choices
from gpt2run.cloud.deploy.contents import Contents
from gpt2run.cloud.deploy.failures import BUILD_FAILED, GcloudFailed, error_in, mendable, quoted
from gpt2run.cloud.deploy.gcloud import ANY_FAILURE, Gcloud
from gpt2run.cloud.deploy.live import BAKED_LABEL, LiveService, Secret
from gpt2run.cloud.deploy.spend_cap import make_spend_cap
from gpt2run.cloud.service import cloud_run
from gpt2run.cloud.service.spec import ServiceSpec
from gpt2run.errors import UserError
from gpt2run.settings import variable
from gpt2run.text.restrictions import Record, required_of, write_record

LOG_LINES = 40
_KEYS, _RULES = variable("api_keys"), variable("required_rules")
_LINK_KEY = variable("link_key")
_ANYONE = ("--member=allUsers", "--role=roles/run.invoker")


class Outcome(NamedTuple):
    live: LiveService
    models: list[Model]
    text: str | None = None  # of the default model
    unchecked: str = ""  # why it could not be called


@dataclass(frozen=True)
class Rollout:
    gcloud: Gcloud
    choices: Choices
    service: ServiceSpec
    before: LiveService
    contents: Contents
    folder: Path | None  # that Cloud Build makes the image from, unless there is an image
    kept_rules: Record

    @property
    def account(self) -> str:
        return self.choices.account_for(self.before, self.gcloud.project)

    @property
    def needs_link_key(self) -> bool:
        """An image that is not described may hold a template."""
        before, rules = self.before, self.contents.rules.values()
        has_one = _LINK_KEY in before.secrets or "link_key" in before.settings
        may_have_items = self.choices.image or any(self.kept_rules.values())
        return not has_one and bool(any(r.template for r in rules) if rules else may_have_items)

    def script(self) -> Iterator[str]:
        """What `run` does in a new project, as shell commands.

        They write no record of the rules, so the server still checks any that a service has.
        """
        gcloud, stores_keys = self.gcloud, bool(self.choices.settings.api_keys)
        yield from project.first_commands(
            gcloud, self.account, bool(self.folder), stores_keys, self.needs_link_key
        )
        secrets = {_KEYS: (project.keys_secret(gcloud.service), "latest")} if stores_keys else {}
        if self.needs_link_key:
            secrets[_LINK_KEY] = project.link_secret(gcloud.service), "latest"
        yield from (gcloud.shown(*words) for words in self._grants(secrets))
        builder = cloud_run.account_address(project.BUILD_ACCOUNT, gcloud.project or "PROJECT")
        yield gcloud.shown(*self._deploy_words(self.service, secrets, builder))
        if self.choices.public:
            yield gcloud.shown(
                "run", "services", "update", gcloud.service, "--no-invoker-iam-check"
            )

    def run(self) -> Outcome:
        """A service is opened only once it has its limits, and any spend cap."""
        gcloud, choices = self.gcloud, self.choices
        if choices.spend_cap:
            make_spend_cap(gcloud, choices.spend_cap)
        live = self._deploy(*self._prepare_project())
        if self.before.pinned:
            gcloud.run("run", "services", "update-traffic", gcloud.service, "--to-latest")
        caller = Caller(gcloud, live, next(iter(choices.settings.api_keys), None))
        try:
            if choices.public is False and not caller.await_access(is_public=False):
                close = ("run", "services", "remove-iam-policy-binding", gcloud.service, *_ANYONE)
                raise mendable("it was deployed, but still answers anyone", gcloud.shown(*close))
            outcome = self._check(caller, live)
            if choices.public and not self.before.is_public:
                outcome = self._open(caller, outcome)
        except smoke.Failed as failure:
            logs = gcloud.shown("run", "services", "logs", "read", gcloud.service)
            mend = self.rollback(self.before.revision) if self.before.revision else logs
            raise mendable(f"it was deployed, but {failure}", mend) from None
        if not self.contents.rules:
            self._record(outcome.models)
        return outcome

    def rollback(self, revision: str) -> str:
        back = f"--to-revisions={revision}=100"
        return self.gcloud.shown("run", "services", "update-traffic", self.gcloud.service, back)

    def _prepare_project(self) -> tuple[dict[str, Secret], str | None]:
        """The service's secrets, and the account that builds it."""
        gcloud, keys = self.gcloud, self.choices.settings.api_keys
        project.enable(gcloud, project.apis_for(bool(self.folder), bool(keys)))
        ours = cloud_run.account_address(cloud_run.SERVE_ACCOUNT, gcloud.project)
        if self.account == ours != self.before.account:
            project.make_account(gcloud, cloud_run.SERVE_ACCOUNT)
        builder = project.make_builder(gcloud) if self.folder else None
        secrets = self.before.secrets | ({_KEYS: project.store_keys(gcloud, keys)} if keys else {})
        for words in self._grants(secrets):
            gcloud.change_project(*words)
        if self.needs_link_key and (link_key := project.make_link_key(gcloud, self.account)):
            secrets[_LINK_KEY] = link_key
        return secrets, builder

    def _grants(self, secrets: Mapping[str, Secret]) -> Iterator[list[str]]:
        """An account that the service already has may already read what the service used."""
        granted = self.before if self.account == self.before.account else LiveService()
        names = {name for name, _ in secrets.values()} - {n for n, _ in granted.secrets.values()}
        places = [
            place
            for name in ("model", "models_dir")
            if (place := self.service.settings.get(name)) and place != granted.settings.get(name)
        ]
        return project.grants(self.account, names, places)

    def _deploy(self, secrets: Mapping[str, Secret], builder: str | None) -> LiveService:
        record = write_record(self.contents.record or self.kept_rules)
        service = replace(
            self.service, settings={**self.service.settings, "required_rules": record}
        )
        words = self._deploy_words(service, secrets, builder)
        doing = "building and deploying" if self.folder else "deploying"
        try:
            deployed = self.gcloud.run(*words, "--format=json", doing=doing)
        except GcloudFailed as failure:
            if re.search(BUILD_FAILED, error_in(failure.said)):
                raise UserError(f"{failure}\n{self._build_log()}") from None
            raise
        return LiveService.of(json.loads(deployed or ""))

    def _deploy_words(
        self, service: ServiceSpec, secrets: Mapping[str, Secret], builder: str | None
    ) -> list[str]:
        """It names what differs from the latest revision, so no other value is in a command."""
        gcloud, latest = self.gcloud, self.before.latest or self.before
        whole = service.variables(cloud_run.PROXIES)
        pinned = ("threads", "trusted_proxies", "max_queue")  # These would get their usual values.
        changed = {
            name: text
            for name, text in service.settings.items()
            if name in pinned or latest.settings.get(name) != text
        }
        source = str(self.folder) if self.folder else None
        service = replace(service, settings=changed)
        words = cloud_run.deploy_command(service, gcloud.region, self.account, source)[1:]
        if self.folder and builder:
            path = f"projects/{gcloud.project or 'PROJECT'}/serviceAccounts/{builder}"
            words.append(f"--build-service-account={path}")
        if stale := [name for name in map(variable, latest.settings) if name not in whole]:
            words.append(f"--remove-env-vars={','.join(stale)}")
        if new := {k: ":".join(v) for k, v in secrets.items() if latest.secrets.get(k) != v}:
            words.append(f"--update-secrets={cloud_run.dictionary(new)}")
        if stale := [name for name in latest.secrets if name not in secrets]:
            words.append(f"--remove-secrets={','.join(stale)}")
        if self.before.baked:
            words.append(f"--remove-labels={BAKED_LABEL}")
        if latest.gpu and not service.gpu:
            words.append("--gpu=0")
        if self.choices.public is False:  # A service may have been opened in either way.
            words += ["--invoker-iam-check", "--no-allow-unauthenticated"]
        return words

    def _build_log(self) -> str:
        """gcloud does not give the build's id, but it tags the build with the service's name."""
        gcloud = self.gcloud
        newest = (f"--filter=tags=service_{gcloud.service}", "--limit=1", "--format=value(id)")
        if not (build := gcloud.run("builds", "list", *newest, unless=ANY_FAILURE)):
            listing = gcloud.shown("builds", "list")
            return f"The image did not build. To find its log, run:\n  {listing}"
        # A build keeps its log in a bucket, or else in Cloud Logging, which gives the newest first.
        lines = (gcloud.run("builds", "log", build, unless=ANY_FAILURE) or "").splitlines()
        if len(lines) < LOG_LINES / 4:
            entries = f'resource.type="build" AND resource.labels.build_id="{build}"'
            last = (f"--limit={LOG_LINES}", "--format=value(textPayload)")
            logged = gcloud.run("logging", "read", entries, *last, unless=ANY_FAILURE)
            lines = logged.splitlines()[::-1] if logged else lines
        whole = gcloud.shown("beta", "builds", "log", build, f"--region={gcloud.region}")
        end = quoted("\n".join(lines[-LOG_LINES:]))
        return f"The image did not build. Its log ends:\n{end}\nFor all of it, run:\n  {whole}"

    def _check(self, caller: Caller, live: LiveService) -> Outcome:
        device = "gpu" if self.service.gpu else "cpu"
        try:
            caller.require_ready({"fingerprint": self.contents.fingerprint, "device": device})
            models = caller.models()
        except NoAccess as reason:
            return Outcome(live, [], unchecked=str(reason))
        texts = [caller.text_of(model) for model in models]
        return Outcome(live, models, texts[0])

    def _open(self, caller: Caller, outcome: Outcome) -> Outcome:
        """Recent organisations refuse `allUsers`, and a few insist on the check of callers."""
        gcloud, update = self.gcloud, ("run", "services", "update", self.gcloud.service)
        by_policy = ("run", "services", "add-iam-policy-binding", gcloud.service, *_ANYONE)
        undo: tuple[str, ...] = (*update, "--invoker-iam-check")
        if gcloud.run(*update, "--no-invoker-iam-check", unless="requireInvokerIam") is None:
            gcloud.run(*by_policy)
            undo = ("run", "services", "remove-iam-policy-binding", gcloud.service, *_ANYONE)
        if not caller.await_access(is_public=True):
            raise smoke.Failed("it still refuses strangers, some minutes after it was opened")
        if not outcome.unchecked:
            return outcome
        try:
            return self._check(caller, outcome.live)
        except smoke.Failed as failure:
            gcloud.run(*undo)
            raise smoke.Failed(f"{failure}, so it was closed again") from None

    def _record(self, models: list[Model]) -> None:
        """Only the running server knows the templates of an image that was not described."""
        shown, record = record_of(models), dict(self.kept_rules)
        for name, rules in shown.items():
            # It shows its limits, but no words. It would not run without the record's.
            for old in required_of(name, shown, self.kept_rules):
                rules = rules | {key: value for key, value in old.items() if isinstance(value, str)}
            record[name] = rules
        if any(rules and rules != self.kept_rules.get(name) for name, rules in record.items()):
            setting = cloud_run.dictionary({_RULES: write_record(record)})
            update = ("run", "services", "update", self.gcloud.service)
            self.gcloud.run(*update, f"--update-env-vars={setting}")
