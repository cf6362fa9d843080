"""What a service on Cloud Run is set to now, which an update must keep."""

import json
import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

from gpt2run.cloud.deploy.failures import DENIED
from gpt2run.cloud.deploy.gcloud import Gcloud
from gpt2run.cloud.service.cloud_run import target_of
from gpt2run.cloud.service.spec import Billing
from gpt2run.host.variables import PREFIX
from gpt2run.settings import Settings, variable

DEFAULT_MAX_SCALE = 100  # Cloud Run's
# Release 0.2.0 put this on a service whose image holds a `template`, or other `settings`.
BAKED_LABEL = "gpt2run-baked"
_RUN = "run.googleapis.com/"

Secret = tuple[str, str]  # its name and version


@dataclass(frozen=True)
class LiveService:
    """The defaults stand for a service that does not exist yet."""

    url: str = ""
    revision: str = ""  # that has the traffic
    pinned: bool = False  # its traffic does not follow the latest revision, as after a rollback
    is_public: bool = False
    image: str = ""
    gpu: bool = False
    cpu: int | None = None
    memory_gib: int | None = None
    billing: Billing = "request"
    max_instances: int | None = None
    scale_at: float | None = None
    account: str = ""
    baked: str = ""
    settings: dict[str, str] = field(default_factory=dict, repr=False)  # its plain variables
    secrets: dict[str, Secret] = field(default_factory=dict)  # by variable
    # gcloud starts from the latest revision, which after a rollback is not the one described here.
    latest: "LiveService | None" = None

    @classmethod
    def find(cls, gcloud: Gcloud) -> "LiveService":
        absent = "Cannot find service|has not been used in project|SERVICE_DISABLED"
        name = gcloud.service
        found = gcloud.run("run", "services", "describe", name, "--format=json", unless=absent)
        if found is None:
            return cls()
        service = json.loads(found)
        live = cls.of(service)
        latest = service.get("status", {}).get("latestCreatedRevisionName")
        if live.revision and latest not in (None, live.revision):
            serving = gcloud.run("run", "revisions", "describe", live.revision, "--format=json")
            rolled_back = service | {"spec": {"template": json.loads(serving or "")}}
            live = replace(cls.of(rolled_back), latest=live)
        policy = gcloud.run("run", "services", "get-iam-policy", name, unless=DENIED) or ""
        admits_all = bool(re.search(r"\ball(Authenticated)?Users\b", policy))
        return replace(live, is_public=live.is_public or admits_all)

    @classmethod
    def of(cls, service: dict[str, Any]) -> "LiveService":
        template, status = service["spec"]["template"], service.get("status", {})
        own = service["metadata"].get("annotations", {})
        annotations = template.get("metadata", {}).get("annotations", {})
        container = template["spec"]["containers"][0]
        limits = container.get("resources", {}).get("limits", {})
        variables = container.get("env", [])
        serving = [each for each in status.get("traffic", []) if each.get("percent")]
        serving.sort(key=lambda each: -each["percent"])
        cpu = limits.get("cpu", "").removesuffix("000m")
        memory = re.fullmatch(r"([\d.]+)([GM])i?", limits.get("memory", ""))
        caps = (annotations.get("autoscaling.knative.dev/maxScale"), own.get(f"{_RUN}maxScale"))
        by_instance = annotations.get(f"{_RUN}cpu-throttling") == "false"
        targets = (annotations.get(f"{_RUN}scaling-{n}-target", 0) for n in ("concurrency", "cpu"))
        concurrency = template["spec"].get("containerConcurrency", 0)
        return cls(
            url=status.get("url", ""),
            revision=next((each.get("revisionName", "") for each in serving), ""),
            pinned=any(not each.get("latestRevision") for each in serving),
            is_public=own.get(f"{_RUN}invoker-iam-disabled", "").lower() == "true",
            image=container.get("image", ""),
            gpu="nvidia.com/gpu" in limits,
            cpu=int(cpu) if cpu.isdecimal() else None,
            memory_gib=_gib(*memory.groups()) if memory else None,
            billing="instance" if by_instance else "request",
            max_instances=min((int(cap) for cap in caps if cap), default=DEFAULT_MAX_SCALE),
            scale_at=target_of(concurrency, *map(float, targets)) or None,
            account=template["spec"].get("serviceAccountName", ""),
            baked=service["metadata"].get("labels", {}).get(BAKED_LABEL, ""),
            settings={
                entry["name"].removeprefix(PREFIX).lower(): entry["value"]
                for entry in variables
                if entry["name"] in map(variable, Settings.model_fields) and "value" in entry
            },
            secrets={
                entry["name"]: (secret["name"], secret["key"])
                for entry in variables
                if (secret := entry.get("valueFrom", {}).get("secretKeyRef"))
            },
        )

    @property
    def keys_secret(self) -> Secret | None:
        return self.secrets.get(variable("api_keys"))

    @property
    def has_keys(self) -> bool:
        return bool(self.keys_secret or self.settings.get("api_keys"))

    @property
    def own_account(self) -> str:
        """Its account, unless that is Compute Engine's default one."""
        return (
            "" if self.account.endswith("-compute@developer.gserviceaccount.com") else self.account
        )


def _gib(amount: str, unit: str) -> int:
    return math.ceil(float(amount) / (1024 if unit == "M" else 1))
