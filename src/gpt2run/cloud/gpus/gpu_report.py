"""What `gpt2run gpus` prints, from the JSON that docs/reference/gpu-costs.md promises."""

from collections.abc import Sequence
from typing import Any

from gpt2run.cloud.gpus import usage
from gpt2run.cloud.gpus.exporter import Pod
from gpt2run.cloud.gpus.usage import CardUsage, Slice
from gpt2run.cloud.market.market import HOURS_A_MONTH, Market
from gpt2run.cloud.market.slices import profiles_of, stranded
from gpt2run.console.tables import table
from gpt2run.console.wording import counted, paragraph

JSON_VERSION = 1
Json = dict[str, Any]


def prices_json(market: Market, names: Sequence[str]) -> Json:
    cards = []
    for name in names or [name for name in market.hardware.cards if not market.gone(name)]:
        card, price = market.hardware.cards[name], market.card_hour(name)
        profiles = []
        for profile in profiles_of(card):
            count = profile.count_on(card)
            compute, memory_gb = stranded(card, [profile] * count)
            profiles.append(
                {
                    "profile": profile.name,
                    "slices": count,
                    "stranded_compute_units": compute,
                    "stranded_memory_gb": memory_gb,
                    "cost_per_hour": None if price is None else price / count,
                }
            )
        cards.append(
            {
                "type": name,
                "title": card.title,
                "memory_gb": card.memory_gb,
                "machine": next((machine for _, machine in market.hosts(name)), None),
                "cost_per_hour": price,
                "price_region": market.card_region(name),
                "ends": card.ends and str(card.ends),
                "profiles": profiles,
            }
        )
    return {"version": JSON_VERSION, "cards": cards, **market.as_json()}


def prices_text(report: Json, market: Market) -> str:
    def costs(hour: float | None) -> list[str]:
        return [_shown(hour, ".4f"), _shown(hour and hour * HOURS_A_MONTH, ",.2f")]

    rows, notes = [], list[str]()
    for card in report["cards"]:
        rows.append(
            [card["title"] + _mark(card, market), "whole", "1", "-", *costs(card["cost_per_hour"])]
        )
        for each in card["profiles"]:
            compute, memory = each["stranded_compute_units"], each["stranded_memory_gb"]
            lost = " and ".join([f"{compute}g"] * bool(compute) + [f"{memory} GB"] * bool(memory))
            count = str(each["slices"])
            rows.append(["", each["profile"], count, lost or "-", *costs(each["cost_per_hour"])])
        if _mark(card, market):
            notes.insert(0, f"* is at {card['price_region']}'s price, in whole or in part.")
        if retirement := market.retirement(card["type"]):
            notes.append(f"The {card['title']} {retirement}.")
    header = ("Card", "Profile", "Slices", "Stranded", "$ an hour", "$ a month")
    basis = (
        "Prices are for one slice, with its share of what is stranded and of the card's machine."
    )
    footer = paragraph(" ".join([basis, *dict.fromkeys(notes), market.dates()]))
    return f"{table(header, rows, left=2)}\n\n{footer}"


def usage_json(cards: Sequence[CardUsage], market: Market) -> Json:
    report = {
        "version": JSON_VERSION,
        "cards": [
            {
                "uuid": card.seen.uuid,
                "host": card.seen.host,
                "index": card.seen.index,
                "name": card.seen.name,
                "type": card.type,
                "power_w": card.power_w,
                "cost_per_hour": card.cost_per_hour,
                "price_region": market.card_region(card.type),
                "skipped_readings": len(card.seen.skipped),
                "slices": list(map(_slice_json, card.slices)),
            }
            for card in cards
        ],
        "pods": [
            {"namespace": pod.namespace, "pod": pod.name, **used._asdict()}
            for pod, used in usage.by_pod(cards).items()
        ],
        "namespaces": [
            {"namespace": name, **used._asdict()}
            for name, used in usage.by_namespace(cards).items()
        ],
        "skipped_readings": sum(len(card.seen.skipped) for card in cards),
        "idle_cost_per_hour": usage.unheld_cost(cards, "idle"),
        "unattributed_cost_per_hour": usage.unheld_cost(cards, "unknown"),
        "cost_per_hour": usage.total(card.cost_per_hour for card in cards),
    }
    return {**_rounded(report), **market.as_json()}


def _slice_json(each: Slice) -> Json:
    return {
        "id": each.id,
        "profile": each.profile,
        "slice_usage": each.busy.total,
        "card_usage": each.card_usage,
        "memory_mib": each.memory_mib.total,
        "cost_per_hour": usage.total(seat.cost_per_hour for seat in each.seats),
        "charges": [
            {
                "state": "held" if isinstance(holder, Pod) else holder,
                "namespace": holder.namespace if isinstance(holder, Pod) else None,
                "pod": holder.name if isinstance(holder, Pod) else None,
                "cost_per_hour": cost,
            }
            for holder, cost in each.seats
        ],
    }


def usage_text(report: Json, market: Market) -> str:
    columns = ("Of slice", "Of card", "MiB", "$ an hour")
    parts = []
    for card in report["cards"]:
        title = (
            f"{card['host'] or card['uuid']} GPU {card['index']}: {card['name'] or 'unnamed'}, "
            f"{_shown(card['power_w'], '.0f')} W, $ an hour {_shown(card['cost_per_hour'], '.4f')}"
        )
        if _mark(card, market):
            title += f" at {card['price_region']}'s price"
        rows = [[s["profile"] or "whole", _held_by(s), *_figures(s)] for s in card["slices"]]
        parts.append(f"{paragraph(title)}\n{table(('Slice', 'Held by', *columns), rows, left=2)}")
    if report["pods"]:
        rows = [[f"{each['namespace']}/{each['pod']}", *_figures(each)] for each in report["pods"]]
        parts.append(table(("Pod", *columns), rows))
    rows = [[each["namespace"], *_figures(each)] for each in report["namespaces"]]
    for title, key in (("(idle)", "idle_"), ("(pod unknown)", "unattributed_"), ("Total", "")):
        if (cost := report[f"{key}cost_per_hour"]) != 0 or not key:
            rows.append([title, "", "", "", _shown(cost, ".4f")])
    parts.append(table(("Namespace", *columns), rows))
    notes = [
        f"There is no price for {name or 'an unnamed card'}: see --prices and --hardware."
        for name in dict.fromkeys(c["name"] for c in report["cards"] if c["cost_per_hour"] is None)
    ]
    if skipped := report["skipped_readings"]:
        notes.append(f"Skipped: {counted(skipped, 'reading')} with no number in range.")
    basis = "Usage is the share of time spent busy, at the moment of the scrape."
    return "\n\n".join([*parts, paragraph(" ".join([basis, *notes, market.dates()]))])


def _mark(card: Json, market: Market) -> str:
    return "" if card["price_region"] in (None, market.prices.region) else " *"


def _held_by(each: Json) -> str:
    held = [charge for charge in each["charges"] if charge["state"] == "held"]
    if not held:
        return "(idle)" if each["charges"][0]["state"] == "idle" else "(pod unknown)"
    free = len(each["charges"]) - len(held)
    pods = {f"{charge['namespace']}/{charge['pod']}" for charge in held}
    names = f"{len(pods)} pods" if len(pods) > 1 else pods.pop()
    return f"{names}, {free} idle" if free else names


def _figures(each: Json) -> list[str]:
    specs = {
        "slice_usage": ".1%",
        "card_usage": ".1%",
        "memory_mib": ",.0f",
        "cost_per_hour": ".4f",
    }
    return [_shown(each[key], spec) for key, spec in specs.items()]


def _shown(value: float | None, spec: str) -> str:
    return "unknown" if value is None else format(value, spec)


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_rounded, value))
    return round(value, 6) if isinstance(value, float) else value
