"""Calls a live service as its owner, to see that it is what was deployed."""

import time
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import quote

from gpt2run.cloud.deploy import smoke
from gpt2run.cloud.deploy.failures import DENIED
from gpt2run.cloud.deploy.gcloud import ANY_FAILURE, Gcloud, say
from gpt2run.cloud.deploy.live import LiveService
from gpt2run.text.restrictions import Record

TOKEN_HEADER = "X-Serverless-Authorization"
WAIT_S = 300  # for an instance to start
SETTLE_S = 240.0  # for a change of revision or of access to hold everywhere
MOST_MODELS = 16  # A folder may hold hundreds, and each that is asked is loaded.


class NoAccess(smoke.Failed):
    """The owner's own credentials do not reach it, which says nothing against the service."""


class Model(NamedTuple):
    name: str
    example: dict[str, object]  # fields that its template accepts
    listing: dict[str, Any]

    @property
    def is_live(self) -> bool:
        return bool(self.listing.get("template", {}).get("page", {}).get("live", True))


class Caller:
    def __init__(self, gcloud: Gcloud, live: LiveService, key: str | None = None) -> None:
        self._gcloud, self._live, self._key = gcloud, live, key

    def answers_anyone(self) -> bool:
        try:
            smoke.require_ready(self._live.url, {}, {}, WAIT_S)
        except smoke.Failed as failure:
            if failure.status in (401, 403):
                return False
            if failure.status != 404:  # which another program gives, once it has been let in
                raise
        return True

    def await_access(self, is_public: bool) -> bool:
        """Whether it came to be so in time."""
        started_at = time.monotonic()
        while self.answers_anyone() != is_public:
            if (waited_s := time.monotonic() - started_at) >= SETTLE_S:
                return False
            if waited_s > 5:
                say("Waiting for the change of access to hold, which can take some minutes.")
            time.sleep(min(30, 0.2 + waited_s / 2))
        return True

    def require_ready(self, expected: Mapping[str, object]) -> None:
        smoke.require_ready(self._live.url, self._identity, expected, WAIT_S, SETTLE_S)

    def models(self) -> list[Model]:
        """The default first."""
        url, headers = f"{self._live.url}/v1/models", self._headers
        names = [each["id"] for each in smoke.call(url, headers)["data"][:MOST_MODELS]]
        listings = {name: smoke.call(f"{url}/{quote(name)}", headers) for name in names}
        return [Model(name, _example(each), each) for name, each in listings.items()]

    def text_of(self, model: Model) -> str | None:
        """None if it is too busy, or this address has used up its rate limit."""
        try:
            fields = {"model": model.name} | model.example
            return smoke.require_text(self._live.url, self._headers, fields)
        except smoke.Failed as failure:
            if failure.status != 429:
                raise
            return None

    @cached_property
    def _identity(self) -> dict[str, str]:
        """A service account must name the audience, and a person must not.

        Federated credentials give no token of their own, but their account may impersonate itself.
        """
        run, words = self._gcloud.run, ("auth", "print-identity-token")
        audience = f"--audiences={self._live.url}"
        token = run(*words, audience, unless=ANY_FAILURE) or run(*words, unless=ANY_FAILURE)
        if not token and (account := run("config", "get", "account", unless=ANY_FAILURE)):
            itself = f"--impersonate-service-account={account}"
            token = run(*words, audience, "--include-email", itself, unless=ANY_FAILURE)
        if token:
            return {TOKEN_HEADER: f"Bearer {token}"}
        if self.answers_anyone():
            return {}
        raise NoAccess("gcloud's credentials give no identity token")

    @cached_property
    def _headers(self) -> dict[str, str]:
        keys = self._key or self._live.settings.get("api_keys")
        if not keys and self._live.keys_secret:
            name, version = self._live.keys_secret
            access = ("secrets", "versions", "access", version, f"--secret={name}")
            if not (keys := self._gcloud.run(*access, unless=DENIED)):
                raise NoAccess("your account may not read its keys")
        key = {"Authorization": f"Bearer {keys.replace(',', ' ').split()[0]}"} if keys else {}
        return self._identity | key


def record_of(models: list[Model]) -> Record:
    """A server shows which rules it has, but not their words."""
    return {
        name: listing.get("rules", {"template": ""} if "template" in listing else {})
        for name, _, listing in models
    }


def _example(listing: dict[str, Any]) -> dict[str, object]:
    template = listing.get("template", {"takes_prefix": True, "fields": []})
    fields: dict[str, object] = {"prefix": "Once upon a time"} if template["takes_prefix"] else {}
    for rule in template["fields"]:
        if rule["required"] or rule["name"] == "prefix":
            stand_in = rule["default"] or "Example"[: rule["max_length"]]
            fields[rule["name"]] = next(iter(rule["allowed"]), stand_in)
    return fields
