"""The services that the project ships. Run as a module, it writes their manifests."""

import math
from dataclasses import replace
from pathlib import Path

import yaml

from gpt2run.cloud.manifests import cloud_run, knative
from gpt2run.cloud.manifests.service import Gpu, Manifest, ServiceSpec
from gpt2run.models.bundle.layout import Precision
from gpt2run.models.memory import DEFAULT_MAX_BATCH, MemoryBudget, context_bytes, resident_bytes
from gpt2run.models.shape import Shape

HEADROOM = 1.1

CPU_124M = ServiceSpec(cpu=2, memory_gib=2, max_batch=DEFAULT_MAX_BATCH, max_instances=3)
CPU_355M = replace(CPU_124M, memory_gib=3)
# A project's first quota on Cloud Run is three L4s.
L4 = ServiceSpec(cpu=4, memory_gib=16, max_batch=32, max_instances=3, gpu=Gpu())
GKE = ServiceSpec(cpu=2, memory_gib=8, max_batch=32, max_instances=2, gpu=Gpu())
_SHARE = ServiceSpec(cpu=1, memory_gib=6, max_batch=16, max_instances=4)
# Nothing else keeps four containers from each other's part of an L4's 24 GB.
_QUARTER = replace(_SHARE, settings={"gpu_memory": "5GiB"})
TIME_SHARING = replace(_QUARTER, gpu=Gpu(sharing="time-sharing", clients=4))
MPS = replace(_QUARTER, gpu=Gpu(sharing="mps", clients=4))
MIG = replace(_SHARE, max_instances=7, gpu=Gpu("nvidia-tesla-a100", partition="1g.5gb"))


def cpu_service(shape: Shape, precision: Precision) -> ServiceSpec:
    """The smallest Cloud Run instance, from 2 vCPUs up, that holds a batch of full windows."""
    needed = (
        MemoryBudget.on_host(0, workers=1).taken
        + resident_bytes(shape, precision)
        + DEFAULT_MAX_BATCH * context_bytes(shape, precision)
    )
    gib = max(CPU_124M.memory_gib, math.ceil(needed * HEADROOM / 2**30))
    fitting = (cpu for cpu, (_, most) in cloud_run.MEMORY_GIB.items() if cpu > 1 and gib <= most)
    return replace(CPU_124M, cpu=next(fitting, 8), memory_gib=gib)


def manifests() -> dict[str, tuple[str, Manifest]]:
    """By path: what the file is for, and its data."""
    run = "Cloud Run {}. Fill in IMAGE and ACCOUNT: see docs/deploy.md."
    gke = "Knative on GKE, {}. Fill in IMAGE: see docs/gke.md."
    return {
        "service.yaml": (gke.format("an L4 for each pod"), knative.manifest(GKE)),
        "deploy/knative-time-sharing.yaml": (
            gke.format("four pods taking turns on an L4"),
            knative.manifest(TIME_SHARING),
        ),
        "deploy/knative-mps.yaml": (
            gke.format("four pods at once on an L4"),
            knative.manifest(MPS),
        ),
        "deploy/knative-mig.yaml": (
            gke.format("a seventh of an A100 for each pod"),
            knative.manifest(MIG),
        ),
        "deploy/cloud-run-cpu.yaml": (
            run.format("on a CPU, for 124M"),
            cloud_run.manifest(CPU_124M),
        ),
        "deploy/cloud-run-l4.yaml": (run.format("on an L4"), cloud_run.manifest(L4)),
    }


if __name__ == "__main__":
    for path, (purpose, data) in manifests().items():
        header = f"# {purpose}\n# `make manifests` writes this file.\n"
        Path(path).write_text(header + yaml.safe_dump(data, sort_keys=False))
