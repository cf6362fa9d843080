"""All four ways to deploy give the same safe service. Each here runs a real server."""

import shutil
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from typing import NamedTuple

import pytest
import requests
import yaml

from benchmarks.queueing_proxy import queueing_proxy
from gpt2run.cloud.service import presets
from tests.deploy.gcloud import ROOT, commands_in_markdown
from tests.deploy.test_pipeline import IMAGE, Workspace
from tests.support.google_cloud import PROJECT, SERVE_ACCOUNT
from tests.support.server import Server

KEY = "a-key-that-is-long-and-secret"

pytestmark = pytest.mark.slow


class Deployed(NamedTuple):
    """A service that strangers can reach."""

    server: Server
    concurrency: int
    has_no_roles: bool
    proxies_after_the_client: int = 0
    key: str | None = None


def on_cloud_run(google):
    roles = [role for account, role, _ in google.roles if account == SERVE_ACCOUNT]
    has_no_roles = google.revision["--service-account"] == SERVE_ACCOUNT and not roles
    return Deployed(google.server, int(google.revision["--concurrency"]), has_no_roles)


def by_command(google, model):
    google.deploy(model, "--public")
    return on_cloud_run(google)


def by_cloud_build(google, model):
    """The owner opens it in the console, and the next build notices."""
    workspace = Workspace(google.folder)
    shutil.copytree(model, workspace.folder / "model/run1")
    google.apis |= {"run.googleapis.com", "iam.googleapis.com"}
    google.accounts.add(SERVE_ACCOUNT)
    google.is_federated, google.refusals = True, {"^services": "PERMISSION_DENIED: serviceusage"}
    google.images[IMAGE] = {"GPT2RUN_MODEL": str(workspace.folder / "build/bundle")}
    workspace.steps("check", "model", _MODEL="model/")
    for google.checks_invokers in (True, False):
        done = workspace.step("deploy", google.env)
        assert "and wrote: " in done.stdout, done.stderr
    return on_cloud_run(google)


def by_plain_gcloud(google, model):
    page = (ROOT / "docs/reference/cloud-run.md").read_text().replace("$PROJECT", PROJECT)
    [words] = [each for each in commands_in_markdown(page) if "--source=." in each]
    google.apis.add("run.googleapis.com")
    google.accounts.add(SERVE_ACCOUNT)
    google.images["built"] = {"GPT2RUN_MODEL": str(model)}
    google.gcloud(["--image=built" if word == "--source=." else word for word in words[1:]])
    return on_cloud_run(google)


def by_knative(google, model):
    """`gke.sh publish` insists on the secret. The GPU is left out."""
    spec = yaml.safe_load((ROOT / "service.yaml").read_text())["spec"]["template"]["spec"]
    env = {each["name"]: each.get("value", KEY) for each in spec["containers"][0]["env"]}
    env |= {"K_SERVICE": "gpt2run", "KUBERNETES_SERVICE_HOST": "127.0.0.1", "GPT2RUN_DEVICE": "cpu"}
    server = google.keep(Server(model=model, env=env))
    has_no_roles = "serviceAccountName" not in spec and not spec["automountServiceAccountToken"]
    return Deployed(server, spec["containerConcurrency"], has_no_roles, 2, KEY)


@pytest.mark.parametrize("way", [by_command, by_cloud_build, by_plain_gcloud, by_knative])
def test_every_way_is_safe(way, google, slow_model):
    deployed = way(google, slow_model)
    server = deployed.server

    def ask(client, key=deployed.key, **fields):
        hops = ["198.51.100.7", client, *["10.0.0.1"] * deployed.proxies_after_the_client]
        headers = {"X-Forwarded-For": ", ".join(hops), "Authorization": f"Bearer {key}"}
        return server.post("/generate", json=fields, headers=headers)

    assert deployed.has_no_roles
    settings = server.settings()
    assert settings["trusted_proxies"] == 1 + deployed.proxies_after_the_client
    assert server.get("/ready").json()["max_batch"] + settings["max_queue"] < deployed.concurrency
    if deployed.key:
        assert (ask("192.0.2.1", None, length=1).status_code, ask("192.0.2.1", length=1).ok) == (
            401,
            True,
        )
        return
    assert settings["deadline_ms"] == 30_000
    assert ask("192.0.2.9", length=1000).json()["usage"]["completion_tokens"] == 200
    statuses = [ask("192.0.2.1", prefix="x" * 3000, length=1).status_code for _ in range(8)]
    assert (statuses[0], statuses[-1], ask("192.0.2.2", length=1).status_code) == (200, 429, 200)


def test_behind_the_platforms_queue_overload_reaches_the_gate(slow_model):
    service = replace(presets.CPU_124M, max_batch=2)
    places, count = service.max_batch + service.max_queue, 3 * service.concurrency
    with (
        ThreadPoolExecutor(count) as pool,
        Server(model=slow_model, env=service.variables(0)) as server,
        queueing_proxy(server.port, service.concurrency) as port,
    ):
        url = f"http://127.0.0.1:{port}/generate?length=40000"
        replies = as_completed([pool.submit(requests.get, url) for _ in range(count)], 120)
        assert {next(replies).result().status_code for _ in range(count - places)} == {429}
        assert sum(server.occupancy()) == places
