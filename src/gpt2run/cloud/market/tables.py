"""The format of the prices and hardware files. docs/reference/cost.md promises it."""

import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

FORMAT_VERSION = 1
Amount = Annotated[float, Meta(ge=0, le=1e6)]
Allowance = Annotated[float, Meta(ge=0, le=1e12)]
Positive = Annotated[float, Meta(ge=1e-3, le=1e6)]
Share = Annotated[float, Meta(ge=0, lt=1)]
Count = Annotated[int, Meta(ge=1, le=10**5)]
Pair = tuple[Positive, Positive]
Power = Annotated[float, Meta(ge=0, le=1)]


class Table(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    source: str = ""


class CloudRunPrices(Table, frozen=True):
    request_vcpu_s: Amount
    request_gib_s: Amount
    million_requests: Amount
    instance_vcpu_s: Amount
    instance_gib_s: Amount
    l4_s: Amount
    # The free tier, for a month.
    free_request_vcpu_s: Allowance = 0
    free_request_gib_s: Allowance = 0
    free_requests: Allowance = 0
    free_instance_vcpu_s: Allowance = 0
    free_instance_gib_s: Allowance = 0

    def hour(self, vcpus: int, gib: int, by_request: bool, gpu: bool = False) -> float:
        """Of one instance, while it is billed."""
        if by_request:
            return 3600 * (vcpus * self.request_vcpu_s + gib * self.request_gib_s)
        return 3600 * (vcpus * self.instance_vcpu_s + gib * self.instance_gib_s + gpu * self.l4_s)

    def free(self, vcpu_s: float, gib_s: float, requests: float, by_request: bool) -> float:
        """The dollars that the free tier takes off a month with this much use."""
        if by_request:
            return (
                min(vcpu_s, self.free_request_vcpu_s) * self.request_vcpu_s
                + min(gib_s, self.free_request_gib_s) * self.request_gib_s
                + min(requests, self.free_requests) / 1e6 * self.million_requests
            )
        return (
            min(vcpu_s, self.free_instance_vcpu_s) * self.instance_vcpu_s
            + min(gib_s, self.free_instance_gib_s) * self.instance_gib_s
        )


class GkePrices(Table, frozen=True):
    cluster_hour: Amount
    system_pool_hour: Amount


class Hourly(Table, frozen=True):
    on_demand: Amount
    spot: Amount | None = None


class Prices(Table, frozen=True):
    version: Literal[1]
    date: datetime.date
    region: Annotated[str, Meta(pattern=r"^[a-z]+-[a-z]+[0-9]+\Z")]
    cloud_run: CloudRunPrices
    gke: GkePrices
    machines: dict[str, Hourly]
    cards: dict[str, Hourly]


class CpuSpeeds(Table, frozen=True):
    gb_per_s: Pair
    int8_gops: Pair
    float32_gops: Pair
    scaling: tuple[Power, Power]
    request_ms: Pair


class GpuSpeeds(Table, frozen=True):
    bandwidth_share: Pair
    compute_share: Pair
    step_ms: Pair
    layer_ms: Pair
    sequence_ms: Pair
    cache_reads: Pair
    request_ms: Pair
    reserved_share: Share
    context_gb: Amount
    host_gb: Amount


class ColdStart(Table, frozen=True):
    process_s: Pair
    weights_mb_per_s: Pair
    gpu_compile_s: Pair
    node_s: Pair


class CloudRunLimits(Table, frozen=True):
    l4_regions: list[str]
    l4_quota: Count
    idle_minutes: Amount


class GkeLimits(Table, frozen=True):
    reserved_vcpus: list[tuple[Positive, Share]]
    reserved_gib: list[tuple[Positive, Share]]
    system_vcpus: Amount
    system_gib: Amount
    sidecar_vcpus: Amount
    sidecar_gib: Amount
    idle_minutes: Amount


class Machine(Table, frozen=True):
    vcpus: Count
    memory_gib: Positive
    card: str | None = None  # None takes any card that is attached


class CardSpec(Table, frozen=True):
    title: str
    words: Annotated[list[str], Meta(min_length=1)]
    memory_gb: Count
    gb_per_s: Positive
    tflops: Positive
    most_vcpus: Count
    attached: bool = False
    profiles: list[Annotated[str, Meta(pattern=r"^[1-9]g\.[1-9][0-9]*gb\Z")]] = []
    compute_units: Count = 7  # the g of a profile that takes the whole card
    ends: datetime.date | None = None
    successor: str | None = None


class HardwareTable(Table, frozen=True):
    version: Literal[1]
    date: datetime.date
    cpu: CpuSpeeds
    gpu: GpuSpeeds
    start: ColdStart
    cloud_run: CloudRunLimits
    gke: GkeLimits
    machines: dict[str, Machine]
    cards: dict[str, CardSpec]
