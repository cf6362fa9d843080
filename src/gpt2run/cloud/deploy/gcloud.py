"""Runs gcloud, and turns each usual failure into a sentence and the command that mends it."""

import contextlib
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass

from gpt2run.console.wording import printable
from gpt2run.errors import UserError

_ADD_ROLE = "gcloud projects add-iam-policy-binding {project} --member="
# What gcloud says, then what we say. Several say PERMISSION_DENIED, so the order matters.
_FAILURES = (
    (
        r"not currently have an active account|problem (refreshing|reauthenticating)",
        "gcloud is not logged in",
        "gcloud auth login",
    ),
    (
        r"(?i:billing.{0,60}(not[ _]found|not enabled|must be enabled|disabled|not open))",
        "the project {project} has no billing account",
        "gcloud billing projects link {project} --billing-account=BILLING_ACCOUNT",
    ),
    (
        r"default service account is missing|could not resolve source",
        "the account that builds lacks a role, which takes a minute or two to apply once given",
        _ADD_ROLE + "serviceAccount:{builder} --role=roles/run.builder",
    ),
    (
        r"(?i:quota.{0,200}gpu|gpu.{0,200}quota)",
        "the project has no quota for an L4 without zonal redundancy in {region}",
        "gcloud beta quotas preferences create --project={project} --service=run.googleapis.com "
        "--quota-id=NvidiaL4GpuAllocNoZonalRedundancyPerProjectRegion --dimensions=region={region} "
        "--preferred-value=1",
    ),
    (
        r"cannot run builds of this machine type",
        "a GPU service is built on a machine that needs a paid billing account, not a trial",
        "gcloud billing projects link {project} --billing-account=BILLING_ACCOUNT",
    ),
    (
        r"Build failed",
        "the image did not build, and the build's log says why",
        "gcloud builds log {build} --project={project} --region={region}",
    ),
    (
        r"container failed",
        "the container did not start, and its log says why",
        "gcloud run services logs read {service} --project={project} --region={region}",
    ),
    (
        r"(?i:actAs)",
        "your account may not act as the account that the service runs as",
        _ADD_ROLE + "user:{user} --role=roles/iam.serviceAccountUser",
    ),
    (
        r"secretmanager\.\S+'? denied",
        "your account may not store the keys",
        _ADD_ROLE + "user:{user} --role=roles/secretmanager.admin",
    ),
    (
        r"run\.services\.setIamPolicy",
        "your account may not change who can call the service",
        _ADD_ROLE + "user:{user} --role=roles/run.admin",
    ),
    (
        r"serviceusage\.|to enable service",
        "your account may not turn on the project's APIs",
        _ADD_ROLE + "user:{user} --role=roles/serviceusage.serviceUsageAdmin",
    ),
    (
        r"PERMISSION_DENIED|does not have permission|Permission '\S+' denied",
        "your account lacks a role on {project}, or there is no such project",
        _ADD_ROLE + "user:{user} --role=roles/run.sourceDeveloper",
    ),
)
_FOUND = {
    "builder": (r"\d+-compute@developer\.gserviceaccount\.com", "ACCOUNT"),
    "build": (r"\b[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}\b", "BUILD_ID"),
    "user": (r"[\w.+-]+@(?![\w.-]*gserviceaccount)[\w-]+(?:\.[\w-]+)+", "YOUR_ADDRESS"),
}


def mendable(sentence: str, command: str) -> UserError:
    return UserError(f"{sentence}. Run:\n  {command}")


@dataclass(frozen=True)
class Gcloud:
    """For one service. Arguments go as a list, so no shell ever reads a user's text."""

    service: str
    region: str
    project: str = ""

    def command(self, *words: str) -> list[str]:
        regional = words[0] == "run" and not any(w.startswith("--region=") for w in words)
        region, project = f"--region={self.region}", f"--project={self.project}"
        return ["gcloud", *words, *[region] * regional, *[project] * bool(self.project), "--quiet"]

    def run(
        self, *words: str, secret: str = "", show: bool = False, unless: str = ""
    ) -> str | None:
        """Its output, or None if it fails with words that match `unless`.

        `secret` is its input. With `show`, its progress goes to the terminal as it comes.
        """
        if not (program := shutil.which("gcloud")):
            raise mendable(
                "gcloud is not installed; get it from https://cloud.google.com/sdk/docs/install",
                "gcloud init",
            )
        command, said = self.command(*words), ""
        with (
            tempfile.TemporaryFile() as output,
            subprocess.Popen(
                [program, *command[1:]],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.PIPE,
                encoding="utf-8",
                errors="replace",
            ) as process,
        ):
            assert process.stdin and process.stderr
            with contextlib.suppress(BrokenPipeError), process.stdin:
                process.stdin.write(secret)
            for line in process.stderr:
                said += line
                if show:
                    print(printable(line.rstrip()), file=sys.stderr)
            if not process.wait():
                output.seek(0)
                return output.read().decode(errors="replace").strip()
        if unless and re.search(unless, said):
            return None
        raise self._explained(command, said)

    def _explained(self, command: list[str], said: str) -> UserError:
        names = vars(self) | {
            name: match[0] if (match := re.search(pattern, said)) else placeholder
            for name, (pattern, placeholder) in _FOUND.items()
        }
        error = said[max(0, said.rfind("ERROR:")) :]  # its progress has such words too
        for pattern, sentence, mend in _FAILURES:
            if re.search(pattern, error, re.DOTALL):
                return mendable(sentence.format_map(names), mend.format_map(names))
        failed = shlex.join(command[:4])
        return UserError(f"{failed} failed: {printable(' '.join(error.split())[:600])}")
