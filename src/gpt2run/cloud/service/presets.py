"""The services that the project ships. Run as a module, it writes their manifests."""

import math
from dataclasses import replace
from pathlib import Path

import yaml

from gpt2run.cloud.service import knative, node_pool
from gpt2run.cloud.service.cloud_run import MEMORY_GIB
from gpt2run.cloud.service.spec import Gpu, Manifest, ServiceSpec
from gpt2run.models.memory import (
    DEFAULT_MAX_BATCH,
    MemoryBudget,
    gpu_limit,
    limit_for_models,
    resident_bytes,
)
from gpt2run.models.precision import Precision
from gpt2run.models.shape import Shape

GIB = 2**30
L4_BYTES = 22 * GIB  # as its driver reports it, rounded down
# A young account may have this much in a region, and Cloud Run refuses a maximum that passes it.
FIRST_QUOTA_VCPUS, FIRST_QUOTA_GIB = 20, 40

CPU_124M = ServiceSpec(cpu=2, memory_gib=1, max_batch=DEFAULT_MAX_BATCH, max_instances=3)
L4 = ServiceSpec(cpu=4, memory_gib=16, max_batch=32, max_instances=1, gpu=Gpu(), billing="instance")
GKE = ServiceSpec(cpu=2, memory_gib=8, max_batch=32, max_instances=2, gpu=Gpu())
_SHARE = ServiceSpec(cpu=1, memory_gib=6, max_batch=16, max_instances=4)
# Nothing else keeps four containers from each other's part of an L4's 24 GB.
_QUARTER = replace(_SHARE, settings={"gpu_memory": "5GiB"})
TIME_SHARING = replace(_QUARTER, gpu=Gpu(sharing="time-sharing", clients=4))
MPS = replace(_QUARTER, gpu=Gpu(sharing="mps", clients=4))
MIG = replace(_SHARE, max_instances=7, gpu=Gpu("nvidia-tesla-a100", partition="1g.5gb"))


def sized_for(
    models: list[tuple[Shape, Precision]],
    gpu: bool = False,
    cpu: int | None = None,
    max_batch: int | None = None,
    workers: int = 1,
    download_bytes: int = 0,
    context_length: int | None = None,
) -> ServiceSpec:
    """The smallest Cloud Run instance that keeps the models loaded, with a batch of contexts.

    Models that together pass the largest instance take turns in it. A download takes memory too.
    """
    base = L4 if gpu else CPU_124M
    batch = max_batch or base.max_batch
    least, most = (
        limit_for_models(each, batch, workers, context_length) + download_bytes
        for each in ([_largest(models)], models)
    )
    if gpu:
        budget = MemoryBudget.on_gpu(gpu_limit(L4_BYTES))
        fits = min(batch, budget.contexts(*_largest(models), context_length))
        batch = budget.plan(
            *_largest(models), max_batch or max(1, fits), None, context_length
        ).max_batch
        least = most = base.memory_gib * GIB
    sizes = {cpu: (1, 32)} if cpu else {n: r for n, r in MEMORY_GIB.items() if n >= base.cpu}
    sizes = {n: MEMORY_GIB.get(n, limits) for n, limits in sizes.items()}
    cpu = next((n for n, (_, high) in sizes.items() if most <= high * GIB), max(sizes))
    low, high = sizes[cpu]
    gib = max(low, math.ceil(least / GIB), min(high, math.ceil(most / GIB)))
    return replace(base, cpu=cpu, memory_gib=gib, max_batch=batch)


def first_instances(service: ServiceSpec) -> int:
    """The usual maximum, or fewer if a young account's quota would not hold that many."""
    quota = min(FIRST_QUOTA_VCPUS // service.cpu, FIRST_QUOTA_GIB // service.memory_gib)
    return max(1, min(quota, (L4 if service.gpu else CPU_124M).max_instances))


def _largest(models: list[tuple[Shape, Precision]]) -> tuple[Shape, Precision]:
    return max(models, key=lambda model: resident_bytes(*model))


def manifests() -> dict[str, tuple[str, Manifest]]:
    """By path: what the file is for, and its data."""
    gke = "Knative on GKE, {}. Fill in IMAGE: see docs/reference/gke.md."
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
    }


def node_pools() -> str:
    """deploy/node-pools.txt, which gke.sh reads: a line for each pool, with its name and flags."""
    pools = {
        "l4": (GKE, "g2-standard-4"),
        "time-sharing": (TIME_SHARING, "g2-standard-8"),
        "mps": (MPS, "g2-standard-8"),
        "mig": (MIG, "a2-highgpu-1g"),
    }
    return "# `make manifests` writes this file.\n" + "".join(
        " ".join([name, *node_pool.flags(service.gpu or Gpu(), machine)]) + "\n"
        for name, (service, machine) in pools.items()
    )


if __name__ == "__main__":
    Path("deploy/node-pools.txt").write_text(node_pools())
    for path, (purpose, data) in manifests().items():
        header = f"# {purpose}\n# `make manifests` writes this file.\n"
        Path(path).write_text(header + yaml.safe_dump(data, sort_keys=False))
