"""A stand-in for a Google Cloud project, behind a stand-in `gcloud` and a front on loopback.

It keeps what it is told, as Cloud Run does, and runs a real server for each revision. It starts as
a new project in a recent organisation: no API is on, and `allUsers` is refused.
"""

import contextlib
import copy
import http.server
import json
import os
import re
import shlex
import shutil
import sys
import threading
from pathlib import Path

import requests
from click.testing import CliRunner

from gpt2run.cli import main
from tests.deploy import schemas
from tests.deploy.gcloud import command_problems, commands_in, pairs
from tests.deploy.test_documents import variables_set_by
from tests.support.server import Server

PROJECT, RUN = "my-project", "run.googleapis.com/"
DEFAULT_ACCOUNT = "42-compute@developer.gserviceaccount.com"
SERVE_ACCOUNT = f"gpt2run-serve@{PROJECT}.iam.gserviceaccount.com"
BUILD_ID = "0a1b2c3d-0000-4000-8000-0123456789ab"
PROGRAM = """#!{python} -SI
import json, socket, sys
data = sys.stdin.read() if "--data-file=-" in sys.argv else ""
body = json.dumps([sys.argv[1:], data]).encode()
with socket.create_connection(("127.0.0.1", {port})) as line:
    line.sendall(b"POST /gcloud HTTP/1.0\\r\\nContent-Length: %d\\r\\n\\r\\n%s" % (len(body), body))
    output, error = json.loads(line.makefile("rb").read().partition(b"\\r\\n\\r\\n")[2])
print(output)
sys.exit(error and f"Deploying........\\nERROR: (gcloud) {{error}}")
"""


class Refusal(Exception):
    pass


class Google:
    def __init__(self, folder):
        self.folder, self.calls, self.refusals = folder, [], {}  # by a pattern for the command
        self.version, self.is_federated, self.requires_invoker_check = 588, False, False
        self.lag = 0  # After a change, this many calls or requests find it not applied.
        self.apis, self.accounts, self.roles, self.secrets = set(), {DEFAULT_ACCOUNT}, set(), {}
        self.images, self.budgets, self.currency = {}, [], "USD"
        self.revisions, self.serving, self.is_pinned, self.labels = [], None, False, {}
        self.checks_invokers, self.admits_all_users, self.service_max = True, False, 20
        self._lags, self._was_open, self._servers = {}, False, {}
        self._stack, google = contextlib.ExitStack(), self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, reply = google._answer(self.command, self.path, dict(self.headers), body)
                self.send_response(status)
                self.end_headers()
                self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

            do_POST = do_PATCH = do_GET

            def log_message(self, *_):
                pass

        self._http = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        (program := folder / "google/gcloud").parent.mkdir()
        program.write_text(PROGRAM.format(python=sys.executable, port=self._http.server_port))
        program.chmod(0o755)
        self.env = {
            "PATH": f"{program.parent}:{Path(sys.executable).parent}:{os.defpath}",
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_BILLINGBUDGETS": f"{self.url}/budgets/",
        }

    def keep(self, server):
        return self._stack.enter_context(server)

    def close(self):
        self._stack.close()
        self._http.shutdown()
        self._http.server_close()

    def deploy(self, *arguments, input=None, code=0):
        """What `gpt2run deploy` prints. Every command that it runs or suggests must exist."""
        self.calls.clear()
        words = ["deploy", *map(str, arguments), *([] if input is not None else ["--yes"])]
        done = CliRunner().invoke(main, words, input=input, env=self.env)
        assert not isinstance(done.exception, Exception), repr(done.exception)
        assert done.exit_code == code, done.output
        suggested = commands_in("\n".join(re.findall(r"(?m)^(?:  )?gcloud .*--.*", done.output)))
        for command in [["gcloud", *call] for call in self.calls] + suggested:
            assert command_problems(command) == []
        return done.output

    def called(self, *start):
        return [call for call in self.calls if call[: len(start)] == list(start)]

    @property
    def revision(self):
        return self.revisions[self.serving]

    @property
    def server(self):
        return self._servers[self.serving]

    @property
    def is_open(self):
        return self.admits_all_users or not self.checks_invokers

    def gcloud(self, line, data=""):
        words = shlex.split(line) if isinstance(line, str) else line
        self.calls.append(words)
        for pattern, message in self.refusals.items():
            if re.search(pattern, " ".join(words)):
                raise Refusal(message)
        flags = dict(word.partition("=")[::2] for word in words if word.startswith("--"))
        names = [word for word in words if not word.startswith("--")]
        if names[0] in ("run", "iam", "secrets"):
            self._require_api({"secrets": "secretmanager"}.get(names[0], names[0]))
        return self._run(names[1:], flags) if names[0] == "run" else self._other(names, flags, data)

    def _answer(self, method, path, headers, body):
        if path == "/gcloud":
            try:
                return 200, [self.gcloud(*json.loads(body)) or "", None]
            except Refusal as refusal:
                return 200, ["", str(refusal)]
        if path.startswith("/budgets/"):
            return self._budget(method, path, headers, body and json.loads(body))
        if not self._lagging("access"):
            self._was_open = self.is_open
        if not self._was_open and headers.get("X-Serverless-Authorization") != "Bearer id":
            return 403, b"Forbidden"
        if self._lagging("revision"):
            return 200, {"fingerprint": "that of the last revision"}
        headers["X-Forwarded-For"] = f"{headers.get('X-Forwarded-For', '')}, 192.0.2.1"
        reply = requests.request(method, self.server.url + path, data=body, headers=headers)
        return reply.status_code, reply.content

    def _changed(self, what):
        self._lags[what] = self.lag

    def _lagging(self, what):
        self._lags[what] = self._lags.get(what, 0) - 1
        return self._lags[what] >= 0

    def _require_api(self, name):
        if f"{name}.googleapis.com" not in self.apis or self._lagging(f"{name}.googleapis.com"):
            raise Refusal(f"PERMISSION_DENIED: {name} API has not been used in project {PROJECT}")

    def _require_account(self, address):
        if address not in self.accounts or self._lagging(address):
            raise Refusal(f"INVALID_ARGUMENT: Service account {address} does not exist.")

    def _has_role(self, account, role, resource):
        return (grant := (account, role, resource)) in self.roles and not self._lagging(grant)

    def _other(self, names, flags, data):
        match names:
            case ["version"]:
                return f"Google Cloud SDK {self.version}.0.0\ncore 2026.10.02"
            case ["config", "get", what]:
                return PROJECT if what == "project" else "ci@my-project.iam.gserviceaccount.com"
            case ["services", "list"]:
                return "\n".join(self.apis)
            case ["services", "enable", *apis]:
                self.apis.update(apis)
                return self._lags.update(dict.fromkeys(apis, self.lag))
            case ["iam", "service-accounts", "describe", address]:
                return self._require_account(address)
            case ["iam", "service-accounts", "create", name]:
                self.accounts.add(address := f"{name}@{PROJECT}.iam.gserviceaccount.com")
                return self._changed(address)
            case [*_, "add-iam-policy-binding", resource]:
                self._require_account(account := flags["--member"].partition(":")[2])
                self.roles.add(grant := (account, flags["--role"], resource))
                return self._changed(grant)
            case ["projects", "get-iam-policy", _]:
                roles = [{"role": r, "members": [f"serviceAccount:{a}"]} for a, r, _ in self.roles]
                return json.dumps({"bindings": roles})
            case ["projects", "describe", _]:
                return "42"
            case ["billing", "projects", "describe", _]:
                return "billingAccounts/A-B-C"
            case ["secrets", "create", name]:
                if name in self.secrets:
                    raise Refusal(f"Secret [{name}] already exists.")
                return self.secrets.update({name: [data] if data else []})
            case ["secrets", "versions", "add", name]:
                self.secrets[name].append(data)
                return f"projects/42/secrets/{name}/versions/{len(self.secrets[name])}"
            case ["secrets", "versions", "access", version]:
                return self._secret(flags["--secret"], version)
            case ["auth", "print-access-token"]:
                return "access"
            case ["auth", "print-identity-token"]:
                if self.is_federated and "--impersonate-service-account" not in flags:
                    raise Refusal("No identity token can be obtained from the current credentials.")
                if not self.is_federated and "--audiences" in flags:
                    raise Refusal("Invalid account type for `--audiences`.")
                return "id"
            case ["builds", "list"]:
                return BUILD_ID if flags["--filter"] == "tags=service_gpt2run" else ""
            case ["builds", "log", _]:
                return "----- REMOTE BUILD OUTPUT -----"
            case ["logging", "read", entries] if BUILD_ID in entries:
                return "No space left on device\nStep 7: RUN pip install"
        raise Refusal(f"the stand-in does not know {names}")

    def _secret(self, name, version):
        return self.secrets[name][-1 if version == "latest" else int(version) - 1]

    def _run(self, names, flags):
        if not self.revisions and names[0] != "deploy":
            raise Refusal("Cannot find service [gpt2run]")
        match names:
            case ["deploy", _] | ["services", "update", _]:
                self._update(flags)
            case ["services", "get-iam-policy", _]:
                return "bindings:\n- members:\n  - allUsers" if self.admits_all_users else "etag: A"
            case ["services", "add-iam-policy-binding", _]:
                if not self.requires_invoker_check:
                    raise Refusal(
                        "FAILED_PRECONDITION: users do not belong to a permitted customer"
                    )
                self.admits_all_users = True
                self._changed("access")
            case ["services", "update-traffic", _]:
                self.is_pinned = "--to-latest" not in flags
                number = flags.get("--to-revisions", "").partition("=")[0].removeprefix("gpt2run-")
                self.serving = int(number) if self.is_pinned else max(self._servers)
            case ["revisions", "describe", name]:
                return json.dumps(self._template(int(name.removeprefix("gpt2run-"))))
            case ["services", "describe", _]:
                pass
            case _:
                raise Refusal(f"the stand-in does not know {names}")
        return json.dumps(self._service())

    def _update(self, flags):
        if "--no-invoker-iam-check" in flags and self.requires_invoker_check:
            raise Refusal("Constraint constraints/run.managed.requireInvokerIam violated")
        for flag, attribute, value in (
            ("--no-invoker-iam-check", "checks_invokers", False),
            ("--invoker-iam-check", "checks_invokers", True),
            ("--no-allow-unauthenticated", "admits_all_users", False),
        ):
            if flag in flags:
                setattr(self, attribute, value)
                self._changed("access")
        self.service_max = int(flags.get("--max", self.service_max))
        self.labels.pop(flags.get("--remove-labels"), None)
        if not flags.keys() & {"--source", "--image", "--update-env-vars"}:
            return
        first = {"env": {}, "secrets": {}, "--service-account": DEFAULT_ACCOUNT}
        first |= {
            "--cpu": "1",
            "--memory": "512Mi",
            "--concurrency": "80",
            "--max-instances": "100",
        }
        revision = copy.deepcopy(self.revisions[-1]) if self.revisions else first
        revision |= {flag: value for flag, value in flags.items() if value}
        if flags.keys() & {"--cpu-throttling", "--no-cpu-throttling"}:
            revision["is_throttled"] = "--cpu-throttling" in flags
        for kind, word in (("env", "env-vars"), ("secrets", "secrets")):
            for name in filter(None, flags.get(f"--remove-{word}", "").split(",")):
                del revision[kind][name]
            revision[kind] |= pairs(text) if (text := flags.get(f"--update-{word}")) else {}
        self._require_account(revision["--service-account"])
        if "--source" in flags:
            revision["--image"] = self._build(flags)
        self._require_quota(revision)
        self._start(revision)

    def _build(self, flags):
        self._require_api("cloudbuild")
        builder = flags.get("--build-service-account", DEFAULT_ACCOUNT).rpartition("/")[2]
        if not self._has_role(builder, "roles/run.builder", PROJECT):
            raise Refusal(
                "PERMISSION_DENIED: Build failed because the default service account is missing "
                f"required IAM permissions. could not resolve source: {builder}"
            )
        source, image = Path(flags["--source"]), f"images/built:{len(self.images)}"
        app = self.folder / f"app-{len(self.images)}"
        shutil.copytree(source / "model", app / "model")
        baked = variables_set_by(source / "Dockerfile")
        self.images[image] = {
            name: baked[name].replace("/app/", f"{app}/")
            for name in baked.keys() & {"GPT2RUN_MODEL", "GPT2RUN_TEMPLATE"}
        }
        return image

    def _require_quota(self, revision):
        gib = {"512Mi": 0.5}.get(revision["--memory"]) or int(revision["--memory"][:-2])
        if (asked := gib * min(int(revision["--max-instances"]), self.service_max)) > 40:
            raise Refusal(
                f"Max instances must be set to {40 // gib} or fewer to set the requested memory.\n"
                f"Quota violated:\nMemAllocPerProjectRegion requested: {asked * 2**30} allowed: 4"
            )

    def _start(self, revision):
        env = self.images[revision["--image"]] | revision["env"] | {"K_SERVICE": "gpt2run"}
        for variable, reference in revision["secrets"].items():
            name, version = reference.split(":")
            role = "roles/secretmanager.secretAccessor"
            if not self._has_role(revision["--service-account"], role, name):
                raise Refusal(f"Permission denied on secret: {name} for Revision service account")
            env[variable] = self._secret(name, version)
        self.revisions.append(revision)
        server = Server(env={"GPT2RUN_DEADLINE_MS": ""} | env | {"GPT2RUN_DEVICE": "cpu"})
        try:
            self._servers[len(self.revisions) - 1] = self.keep(server)
        except AssertionError as log:
            self.start_log = str(log)
            raise Refusal("The user-provided container failed to start and listen") from None
        if not self.is_pinned:
            self.serving = len(self.revisions) - 1
            self._changed("revision")

    def _template(self, number):
        revision = self.revisions[number]
        env = [{"name": name, "value": value} for name, value in revision["env"].items()]
        for name, reference in revision["secrets"].items():
            secret = dict(zip(("name", "key"), reference.split(":"), strict=True))
            env.append({"name": name, "valueFrom": {"secretKeyRef": secret}})
        limits = {"cpu": revision["--cpu"], "memory": revision["--memory"]}
        limits |= {"nvidia.com/gpu": "1"} if revision.get("--gpu") == "1" else {}
        annotations = {
            "autoscaling.knative.dev/maxScale": revision["--max-instances"],
            f"{RUN}cpu-throttling": str(revision.get("is_throttled", True)).lower(),
        }
        for name in ("scaling-concurrency-target", "scaling-cpu-target"):
            if value := revision.get(f"--{name}"):
                annotations[RUN + name] = value.replace("disabled", "0.0")
        container = {"image": revision["--image"], "env": env, "resources": {"limits": limits}}
        spec = {
            "containers": [container],
            "serviceAccountName": revision["--service-account"],
            "containerConcurrency": int(revision["--concurrency"]),
        }
        return {"metadata": {"annotations": annotations}, "spec": spec}

    def _service(self):
        annotations = {f"{RUN}maxScale": str(self.service_max)}
        annotations |= {} if self.checks_invokers else {f"{RUN}invoker-iam-disabled": "true"}
        service = {
            "metadata": {"labels": self.labels, "annotations": annotations},
            "spec": {"template": self._template(-1)},
        }
        assert schemas.schema_problems(service, schemas.cloud_run_schema()) == []
        traffic = {"revisionName": f"gpt2run-{self.serving}", "latestRevision": not self.is_pinned}
        status = {
            "url": self.url,
            "latestCreatedRevisionName": f"gpt2run-{len(self.revisions) - 1}",
            "traffic": [] if self.serving is None else [traffic | {"percent": 100}],
        }
        return service | {"status": status}

    def _budget(self, method, path, headers, budget):
        """It has the rules that the API's reference gives for a spend cap."""

        def error(status, message):
            return status, {"error": {"message": message}}

        try:
            self._require_api("billingbudgets")
        except Refusal as refusal:
            return error(403, str(refusal))
        if (headers["Authorization"], headers["X-Goog-User-Project"]) != ("Bearer access", PROJECT):
            return error(401, "no credentials")
        if method == "GET":  # It gives one on each page.
            at = int((re.findall(r"pageToken=(\d+)", path) or [0])[0])
            more = {"nextPageToken": str(at + 1)} if self.budgets[at + 1 :] else {}
            return 200, {"budgets": self.budgets[at : at + 1]} | more
        if budget["amount"]["specifiedAmount"]["currencyCode"] != self.currency:
            return error(400, "The currency does not match the billing account's.")
        if method == "PATCH":
            [old] = [each for each in self.budgets if f"/v1/{each['name']}?" in path]
            old["amount"] = budget["amount"]
            return 200, old
        assert path == "/budgets/v1/billingAccounts/A-B-C/budgets"
        assert schemas.schema_problems(budget, schemas.budget_schema()) == []
        self.budgets.append(budget | {"name": f"billingAccounts/A-B-C/budgets/{len(self.budgets)}"})
        self.budgets[-1]["spendCap"] |= {"outputState": "CONFIGURED"}
        return 200, self.budgets[-1]
