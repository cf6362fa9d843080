"""Who holds each card, how much of it they use, and what that costs. None means unknown."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gpt2run.cloud.gpus.exporter import (
    ENGINE_ACTIVE,
    GPU_UTIL,
    MEMORY_USED,
    POWER,
    Device,
    Pod,
    SeenCard,
)
from gpt2run.cloud.market.market import Market
from gpt2run.cloud.market.slices import Profile, apportion, vacancies
from gpt2run.errors import UserError

Holder = Pod | Literal["idle", "unknown"]


class Reading(NamedTuple):
    total: float | None
    by_pod: dict[Pod, float]  # for those that the data tells apart

    def of(self, pods: Sequence[Pod], everyone: Sequence[Pod]) -> float | None:
        if len(pods) == len(everyone):
            return self.total
        return total(self.by_pod.get(pod) for pod in pods)


class Seat(NamedTuple):
    holder: Holder
    cost_per_hour: float | None


@dataclass(frozen=True)
class Slice:
    """A MIG slice, or a whole card."""

    id: str | None  # None for a whole card, and for a slice that the file lacks
    profile: str | None
    size: float | None  # its share of the card's compute
    pods: list[Pod]
    busy: Reading
    memory_mib: Reading
    seats: list[Seat]

    @property
    def card_usage(self) -> float | None:
        return _times(self.busy.total, self.size)


@dataclass(frozen=True)
class CardUsage:
    seen: SeenCard
    type: str | None
    cost_per_hour: float | None
    power_w: float | None
    slices: list[Slice]


class GpuUsage(NamedTuple):
    slice_usage: float | None  # of the slices that are held, weighted by their size
    card_usage: float | None  # in whole cards
    memory_mib: float | None
    cost_per_hour: float | None


def account(seen: SeenCard, market: Market, clients: int | None = None) -> CardUsage:
    """`clients` is the number of seats on each slice or card, where they are shared."""
    name = market.card_of(seen.name)
    card, price = (market.hardware.cards[name], market.card_hour(name)) if name else (None, None)
    sliced = {id: device for id, device in seen.devices.items() if id}
    devices: list[tuple[str | None, Device]] = [*sliced.items()] or [(None, seen.devices[""])]
    profiles = [Profile.parse(device.profile) for _, device in devices]
    known = [profile for profile in profiles if profile] if all(profiles) else []
    if card and known:
        # An exporter that maps shared GPUs may leave out slices that have no pod.
        spare = vacancies(card, known)
        devices += [(None, Device(profile.name)) for profile in spare]
        known += spare
    weights = [profile.compute for profile in known] or [1] * len(devices)
    prices = [None] * len(devices) if price is None else apportion(price, weights)
    slices = []
    for (id, device), weight, cost in zip(devices, weights, prices, strict=True):
        size = weight / card.compute_units if card and known else None if sliced else 1.0
        busy = _busy(device, mig=bool(sliced))
        holders = _holders(device, busy, clients, absent=bool(sliced) and id is None)
        costs = [None] * len(holders) if cost is None else apportion(cost, [1] * len(holders))
        seats = list(map(Seat, holders, costs))
        memory = _reading(device, MEMORY_USED)
        slices.append(Slice(id, device.profile or None, size, device.pods, busy, memory, seats))
    # Power is the card's, whichever slice or pod the line names.
    watts = [w for device in seen.devices.values() for w in device.readings.get(POWER, {}).values()]
    return CardUsage(seen, name, price, max(watts, default=None), slices)


def _holders(device: Device, busy: Reading, clients: int | None, absent: bool) -> list[Holder]:
    if not device.pods:
        in_use = busy.total != 0 and not absent
        return ["unknown" if in_use else "idle"]
    holders: list[Holder] = [pod for pod in device.pods for _ in device.seats.get(pod) or [""]]
    if clients and len(holders) > clients:
        several = f", and hold {len(holders)} seats" * (len(holders) > len(device.pods))
        sharing = "1 pod has" if len(device.pods) == 1 else f"{len(device.pods)} pods share"
        raise UserError(f"--clients is {clients}, but {sharing} a card or slice{several}")
    while len(holders) < (clients or 0):
        holders.append("idle")
    return holders


def _busy(device: Device, mig: bool) -> Reading:
    """DCGM has no GPU_UTIL for a slice: where one appears it is 0, or the card's."""
    util = Reading(None, {}) if mig else _reading(device, GPU_UTIL)
    if util.total is None:
        return _reading(device, ENGINE_ACTIVE)
    by_pod = {pod: value / 100 for pod, value in util.by_pod.items()}
    return Reading(min(1, util.total / 100), by_pod)


def _reading(device: Device, metric: str) -> Reading:
    """One value on every pod's line is the device's, repeated. Newer exporters give each pod its
    own utilisation and memory, which shows only when the values differ."""
    values = device.readings.get(metric, {})
    if not values:
        return Reading(None, {})
    own = {pod: value for pod, value in values.items() if pod}
    if metric != ENGINE_ACTIVE and len(set(values.values())) > 1:
        return Reading(values.get(None, total(own.get(pod) for pod in device.pods)), own)
    value = max(values.values())
    return Reading(value, dict.fromkeys(device.pods, 0) if value == 0 else {})


def by_pod(cards: Sequence[CardUsage]) -> dict[Pod, GpuUsage]:
    held: dict[Pod, list[tuple[Slice, list[Pod]]]] = {}
    for each in _slices(cards):
        for pod in each.pods:
            held.setdefault(pod, []).append((each, [pod]))
    return {pod: _usage(held[pod]) for pod in sorted(held)}


def by_namespace(cards: Sequence[CardUsage]) -> dict[str, GpuUsage]:
    """A shared card's usage is known here if all its pods are in the one namespace."""
    held: dict[str, list[tuple[Slice, list[Pod]]]] = {}
    for each in _slices(cards):
        for name in {pod.namespace for pod in each.pods}:
            held.setdefault(name, []).append((each, [p for p in each.pods if p.namespace == name]))
    return {name: _usage(held[name]) for name in sorted(held)}


def unheld_cost(cards: Sequence[CardUsage], holder: Holder) -> float | None:
    seats = (seat for each in _slices(cards) for seat in each.seats)
    return total(seat.cost_per_hour for seat in seats if seat.holder == holder)


def total(values: Iterable[float | None]) -> float | None:
    listed = list(values)
    return None if None in listed else sum(value or 0 for value in listed)


def _usage(held: list[tuple[Slice, list[Pod]]]) -> GpuUsage:
    busy = [each.busy.of(pods, each.pods) for each, pods in held]
    sizes = [each.size for each, _ in held]
    cards, size = total(map(_times, busy, sizes)), total(sizes)
    seats = [seat for each, pods in held for seat in each.seats if seat.holder in pods]
    return GpuUsage(
        busy[0] if len(held) == 1 else _times(cards, 1 / size if size else None),
        cards,
        total(each.memory_mib.of(pods, each.pods) for each, pods in held),
        total(seat.cost_per_hour for seat in seats),
    )


def _times(a: float | None, b: float | None) -> float | None:
    return None if a is None or b is None else a * b


def _slices(cards: Sequence[CardUsage]) -> Iterator[Slice]:
    return (each for card in cards for each in card.slices)
