"""Every option of a plan: as tables, as a plot, and as the JSON of docs/reference/cost.md."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpt2run.cloud.plan.deployment import Names, deploy_words
from gpt2run.cloud.plan.offers import KINDS
from gpt2run.cloud.plan.quotes import Quote
from gpt2run.cloud.plan.search import LOADS, BreakEven, Plan
from gpt2run.console import plots
from gpt2run.console.tables import table
from gpt2run.console.wording import paragraph, rate, span

JSON_VERSION = 1
POOR_FIT = 0.15
FLOOD = (
    "Billed by request, a flood of requests has no ceiling. --billing instance has one, and pays "
    "for idle time."
)


def details(plan: Plan) -> str:
    demand, ranked = plan.demand, list(enumerate(plan.ranked, 1))
    question = (
        f"These are the cheapest of each kind for {demand.lengths.prompt_tokens} prompt tokens and "
        f"{demand.lengths.new_tokens} new, with a p95 within {demand.p95_s:g} s. Their costs leave "
        "out the free tier."
    )
    rented = table(
        ("#", "Option", "Machine", "Nodes", "Per GPU", "Concurrency", "Memory"),
        ([str(rank), *_rented(quote)] for rank, quote in ranked),
        left=3,
    )
    expected = table(
        (
            "#",
            "Speed",
            "Tokens/s\na node",
            "p95 s",
            "Cold\nstart s",
            "$ a month",
            "$ a million\ntokens",
        ),
        ([str(rank), *_expected(quote)] for rank, quote in ranked),
        left=2,
    )
    parts = [
        paragraph(question),
        rented,
        expected,
        paragraph(f"{_ties(plan)} {_break_even_text(plan, plan.break_even())}".strip()),
        _ruled_out(plan),
        "\n".join(paragraph(note, "- ", "  ") for note in [*_sources(plan), *notes(plan)]),
        paragraph(plan.search.market.dates()),
    ]
    return "\n\n".join(filter(None, parts))


def _rented(quote: Quote) -> list[str]:
    offer, service = quote.offer, quote.offer.service
    machine, gpu = offer.machine, service.gpu
    if gpu and gpu.partition:
        machine += f" {gpu.partition}"
    elif offer.billing == "node" and gpu and quote.market.hardware.cards[gpu.type].attached:
        machine += f" + {offer.hardware}"
    nodes = "-".join(dict.fromkeys((str(quote.fewest_nodes), str(quote.nodes))))
    per_gpu = str(offer.containers) if gpu else "-"
    return [offer.kind, machine, nodes, per_gpu, str(service.max_batch), f"{service.memory_gib}Gi"]


def _expected(quote: Quote) -> list[str]:
    return [
        quote.offer.speeds.basis,
        span(*quote.node_tokens_per_s),
        span(*quote.p95),
        span(*quote.offer.cold_start_s),
        span(*quote.month, dollars=True) + "*" * bool(_borrowed(quote)),
        span(*quote.million_tokens, dollars=True),
    ]


def _borrowed(quote: Quote) -> list[str]:
    """The keys of the prices in its cost that are another region's."""
    offer, market, gpu = quote.offer, quote.market, quote.offer.service.gpu
    if offer.billing == "node":
        keys = market.borrowed_for(offer.machine, gpu.type if gpu else "")
        keys += ["gke.cluster_hour", "gke.system_pool_hour"]
    else:
        keys = [f"cloud_run.{offer.billing}_{unit}" for unit in ("vcpu_s", "gib_s")]
        keys += ["cloud_run.million_requests"] * (offer.billing == "request")
        keys += ["cloud_run.l4_s"] * bool(gpu)
    return [key for key in keys if key in market.borrowed]


def _ties(plan: Plan) -> str:
    ties = [
        f" {rank} ties with {_listed(later)}."
        for rank, quote in enumerate(plan.ranked, 1)
        if (later := [str(other) for other in plan.ties(quote) if other > rank])
    ]
    return f"Ranges of cost that overlap are a tie:{''.join(ties)}" if ties else ""


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def _break_even_text(plan: Plan, found: BreakEven | None) -> str:
    if found is None:
        on_cpu = plan.ranked[0].offer.kind == "cloud-run-cpu"
        asked = any((offer.kind == "cloud-run-cpu") != on_cpu for offer in plan.offers)
        if not asked:
            return ""
        return (
            "No GPU is sure to meet this target."
            if on_cpu
            else ("No CPU is sure to meet this target, so a GPU pays at any load.")
        )
    if found.rps is None:
        tie = f", though one ties with the CPUs at {found.low:g}" if found.low else ""
        return f"By this ranking no GPU pays up to {LOADS[-1]:,g} requests a second{tie}."
    if found.low == found.high:
        return f"A GPU starts to pay at about {rate(found.rps)} (estimated)."
    high = f"{found.high:g}" if found.high else f"over {LOADS[-1]:,g}"
    return f"A GPU starts to pay at about {rate(found.rps)} (estimated: {found.low:g} to {high})."


def _ruled_out(plan: Plan) -> str:
    """Kinds with the same reasons share a heading, and hardware with the same reason a line."""
    kinds: dict[str, list[str]] = {}
    for kind in (*KINDS, None):
        own, lines = [each for each in plan.ruled_out if each.kind == kind], []
        for reason, same in itertools.groupby(own, key=lambda each: each.reason):
            first, *others = (each.hardware for each in same)
            card = first.rpartition(" ")[0] + " " if kind == "gke-mig" else ""
            names = ", ".join([first, *(name.removeprefix(card) for name in others)])
            lines.append(paragraph(f"{names}: {reason}", "    ", "      "))
        if lines:
            kinds.setdefault("\n".join(lines), []).append(kind or "any pool")
    groups = [f"  {', '.join(names)}\n{lines}" for lines, names in kinds.items()]
    return "\n".join(["Ruled out", *groups]) if groups else ""


def _sources(plan: Plan) -> list[str]:
    ranks: dict[str, list[str]] = {}
    for rank, quote in enumerate(plan.ranked, 1):
        ranks.setdefault(quote.offer.speeds.source, []).append(str(rank))
    return [
        *(f"The speed of {_listed(own)} is from {source}." for source, own in ranks.items()),
        "Nodes, p95 and cost are worked out from that speed. Cold starts are all estimated, and "
        "are not in p95.",
    ]


def notes(plan: Plan, quotes: Sequence[Quote] = ()) -> list[str]:
    """Cautions about these options, or about all of them."""
    market, found = plan.search.market, []
    for each in plan.search.calibrations:
        if not each.card:
            found.append(f"Cloud Run's vCPUs are taken to be as fast as those of {each.files}.")
        if each.misfit > POOR_FIT:
            found.append(
                f"The fit misses a level of {each.files} by {each.misfit:.0%}, so its ranges "
                "are that much wider; measure again on a quiet machine."
            )
        if each.most_sequences < 2:
            found.append(f"{each.files} has no batch in it; measure with --concurrency 1,4,16.")
    for quote in quotes or plan.ranked:
        offer, quota = quote.offer, market.hardware.cloud_run.l4_quota
        if keys := _borrowed(quote):
            found.append(
                f"The cost of {offer.kind} uses {market.shipped_region}'s {_listed(keys)}, which "
                f"the file for {market.prices.region} lacks."
            )
        if offer.billing == "request":
            found.append(FLOOD)
        if offer.kind == "cloud-run-l4" and (quote.nodes or 0) > quota:
            found.append(f"cloud-run-l4 needs {quote.nodes} GPUs, and a first quota is {quota}.")
        if offer.service.gpu and (retirement := market.retirement(offer.service.gpu.type)):
            found.append(f"The {offer.hardware} {retirement}.")
        if offer.billing == "node":
            hour = market.prices.gke.cluster_hour + market.prices.gke.system_pool_hour
            found.append(f"GKE's costs include ${hour:.3f} an hour for the cluster and Knative.")
            if market.spot:
                found.append("A spot node can be taken away at any time; Cloud Run has no spot.")
    return list(dict.fromkeys(found))


def as_json(plan: Plan, source: str, names: Names) -> dict[str, Any]:
    demand, break_even = plan.demand, plan.break_even()
    return {
        "version": JSON_VERSION,
        "model": {"name": plan.search.model.name, "parameters": plan.search.model.shape.parameters},
        "load": {
            "rps": demand.rps,
            **demand.lengths._asdict(),
            "p95_s": demand.p95_s,
            "busy_hours": demand.busy_hours,
            "spike": demand.spike and demand.spike._asdict(),
            "requests_per_month": round(demand.requests_a_month, 6),
        },
        "deploy_command": deploy_words(plan.ranked[0], source, names),
        "options": [_option(plan, rank, quote) for rank, quote in enumerate(plan.ranked, 1)],
        "gpu_pays_from": break_even and break_even._asdict() | {"basis": "estimated"},
        "ruled_out": [each._asdict() for each in plan.ruled_out],
        "notes": notes(plan),
        **plan.search.market.as_json(),
    }


def _option(plan: Plan, rank: int, quote: Quote) -> dict[str, Any]:
    offer, service = quote.offer, quote.offer.service

    def marked(ends: tuple[Any, Any], basis: str = offer.speeds.basis) -> dict[str, Any]:
        return {"low": round(ends[0], 6), "high": round(ends[1], 6), "basis": basis}

    return {
        "rank": rank,
        "kind": offer.kind,
        "ties_with": plan.ties(quote),
        "machine": offer.machine,
        "card": service.gpu and service.gpu.type,
        "mig_profile": service.gpu and service.gpu.partition,
        "containers_per_gpu": service.gpu and offer.containers,
        "billing": offer.billing,
        "vcpus": service.cpu,
        "memory_gib": service.memory_gib,
        "concurrency": service.max_batch,
        "precision": offer.precision,
        "speed_source": offer.speeds.source,
        "fallback_prices": _borrowed(quote),
        "nodes": marked((quote.fewest_nodes, quote.nodes)),
        "node_tokens_per_s": marked(quote.node_tokens_per_s),
        "p95_s": marked(quote.p95),
        "cold_start_s": marked(offer.cold_start_s, "estimated"),
        "cost_per_month": marked(quote.month),
        "cost_per_million_tokens": marked(quote.million_tokens),
        "bill_per_month": marked(quote.bill),
        "ceiling_per_month": round(quote.ceiling, 6),
        "cold_starts_per_month": round(quote.cold_starts, 6),
    }


def plot(plan: Plan, path: Path) -> None:
    rps = plan.demand.rps
    loads = [rps * 10 ** (step / 6) for step in range(-9, 13)]
    with plots.figure(path) as grid:
        axes = grid[0, 0]
        for ranked in plan.ranked:
            quotes = (plan.cheapest_at(load, [ranked.offer.kind]) for load in loads)
            low, high = zip(*(quote.month for quote in quotes if quote), strict=True)
            (line,) = axes.plot(
                loads, high, label=f"{ranked.offer.kind}, {ranked.offer.speeds.basis}"
            )
            axes.fill_between(loads, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
        axes.axvline(rps, color="grey", linestyle=":")
        axes.set(
            xscale="log", yscale="log", xlabel="Requests a second", ylabel="US dollars a month"
        )
        axes.set_title(
            f"{plan.search.model.name}, {plan.demand.lengths.new_tokens} tokens, p95 within "
            f"{plan.demand.p95_s:g} s; prices of {plan.search.market.prices.date}"
        )
        axes.legend(fontsize="small")
