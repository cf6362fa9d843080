"""The short answer: what to use, what it costs, and the command that deploys it."""

import shlex
from collections.abc import Iterator

from gpt2run.cloud.deploy.bill import summary
from gpt2run.cloud.plan import deployment, report
from gpt2run.cloud.plan.demand import DAY_S, Demand
from gpt2run.cloud.plan.quotes import Quote
from gpt2run.cloud.plan.search import Plan
from gpt2run.console.wording import counted, figure, money, paragraph, span

TITLE_WIDTH = 10


def as_text(plan: Plan, source: str, names: deployment.Names, details: bool = False) -> str:
    quote = plan.ranked[0]
    rows = (
        paragraph(text, f"{title:{TITLE_WIDTH}}", " " * TITLE_WIDTH)
        for title, text in _rows(plan, details)
    )
    parts = [
        f"{paragraph(f'Use {_rented(quote)}.')}\n{paragraph(_cost(quote))}",
        "\n".join(rows),
        *([report.details(plan)] if details else []),
        _last_step(quote, source, names),
    ]
    return "\n\n".join(parts)


def _rented(quote: Quote) -> str:
    offer, service = quote.offer, quote.offer.service
    assert quote.nodes
    if offer.billing == "node":
        assert service.gpu
        shared = f", {offer.containers} pods a card by {service.gpu.sharing or 'MIG'}"
        nodes = counted(quote.nodes, f"{offer.machine} node")
        return f"GKE with {nodes} ({offer.hardware}{shared * (offer.containers > 1)})"
    size = f"{counted(service.cpu, 'vCPU')} and {service.memory_gib} GiB"
    most = f", on up to {quote.nodes} instances" if quote.nodes > 1 else ""
    if service.gpu:
        return f"Cloud Run with an {offer.hardware} GPU, {size}{most}"
    return f"Cloud Run with {size}, billed by {offer.billing}{most}"


def _cost(quote: Quote) -> str:
    before = _dollars(*quote.before_free_tier)
    if quote.offer.billing == "node":
        return f"It costs about {before} a month, with the cluster's fees."
    if not quote.bill.high:
        return f"It costs $0 a month: the free tier covers the {before} that it uses."
    return f"It costs about {_dollars(*quote.bill)} a month, or {before} without the free tier."


def _rows(plan: Plan, details: bool) -> Iterator[tuple[str, str]]:
    quote, market = plan.ranked[0], plan.search.market
    yield "Load", f"{plan.search.model.name}, {_load(plan.demand)}"
    yield (
        "Speed",
        f"A p95 of {_range(*quote.p95)} s for a whole answer ({quote.offer.speeds.basis})",
    )
    yield "Starts", _cold_starts(quote)
    if quote.offer.billing == "node":
        yield "Idle", f"${quote.cluster_fees:,.2f} a month for the cluster"
        yield "At worst", f"${quote.ceiling:,.2f} a month, with every node running all the time"
    else:
        words = dict(summary(deployment.service_of(quote, deployment.Names()), market))
        yield from ((title, words[title]) for title in ("Idle", "At worst"))
    yield (
        "Prices",
        f"{market.prices.region}'s, {market.prices_origin}, without traffic, logs or tax",
    )
    if details:
        return
    yield from (("Note", note) for note in report.notes(plan, [quote]) if note != report.FLOOD)
    runner_up = "".join(
        f"{each.offer.kind}, at {_dollars(*each.bill)} a month. " for each in plan.ranked[1:2]
    )
    yield "Next best" if runner_up else "More", f"{runner_up}--details shows every option."


def _load(demand: Demand) -> str:
    if demand.rps >= 0.1:
        steady = f"{demand.rps:,.4g} a second"
    else:
        steady = f"{figure(demand.rps * DAY_S * demand.busy_hours / 24)} a day"
    text = f"requests for {demand.lengths.new_tokens} tokens, {steady}"
    if demand.busy_hours < 24:
        text += f", in {demand.busy_hours:g} busy hours"
    if spike := demand.spike:
        text += f", and one spike a month of {spike.requests:,.0f} at {figure(spike.rps)} a second"
    return text


def _cold_starts(quote: Quote) -> str:
    seconds = f"{_range(*quote.offer.cold_start_s)} s"
    if quote.cold_starts < 1:
        return f"A cold start takes {seconds}, but this load keeps an instance warm"
    return (
        f"About {quote.cold_starts:,.0f} of a month's {quote.demand.requests_a_month:,.0f} "
        f"requests wait {seconds} more for a cold start"
    )


def _last_step(quote: Quote, source: str, names: deployment.Names) -> str:
    if not (words := deployment.deploy_words(quote, source, names)):
        return paragraph(
            "`gpt2run deploy` is for Cloud Run. For GKE, add --commands FILE to write the script "
            "that deploys this, and see docs/reference/gke.md."
        )
    return f"To deploy it (add --public to let anyone in):\n  {shlex.join(words)}"


def _range(low: float, high: float) -> str:
    return span(low, high).replace("-", " to ")


def _dollars(low: float, high: float) -> str:
    return " to ".join(dict.fromkeys(f"${money(end)}" for end in (low, high)))
