"""The cheapest offer of each kind for a load, and the load at which a GPU starts to pay."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpt2run.cloud.plan.demand import Demand
from gpt2run.cloud.plan.latency import alone_s
from gpt2run.cloud.plan.offers import KINDS, Kind, Offer, OfferSearch, RuledOut
from gpt2run.cloud.plan.quotes import Quote
from gpt2run.console.wording import money, round_up, span
from gpt2run.errors import UserError

# Requests a second, ten to each power of ten.
LOADS = tuple(float(f"{10 ** (step / 10):.2g}") for step in range(-20, 31))


class BreakEven(NamedTuple):
    """The first of `LOADS` at which the cheapest GPU beats the cheapest CPU, if there is one."""

    rps: float | None  # by the high ends of their costs, as they are ranked
    low: float | None  # where their ranges first meet
    high: float | None  # where the GPU's range is wholly below


@dataclass(frozen=True)
class Plan:
    search: OfferSearch
    demand: Demand
    offers: list[Offer]
    ranked: list[Quote]  # the cheapest of each kind
    ruled_out: list[RuledOut]

    def ties(self, quote: Quote) -> list[int]:
        """The ranks of the other options whose range of cost overlaps this one's."""
        others = ((n, each) for n, each in enumerate(self.ranked, 1) if each is not quote)
        return [rank for rank, other in others if other.month.overlaps(quote.month)]

    def cheapest_at(self, rps: float, kinds: Sequence[Kind]) -> Quote | None:
        demand = self.demand._replace(rps=rps)
        return _cheapest(
            Quote(o, demand, self.search.market) for o in self.offers if o.kind in kinds
        )

    def break_even(self) -> BreakEven | None:
        """None unless both a CPU and a GPU can meet the target."""
        found: list[float | None] = [None, None, None]
        for rps in LOADS:
            cpu, gpu = self.cheapest_at(rps, KINDS[:1]), self.cheapest_at(rps, KINDS[1:])
            if not cpu or not gpu:
                return None
            pays = (
                gpu.budget <= cpu.budget,
                gpu.month.low <= cpu.budget,
                gpu.budget <= cpu.month.low,
            )
            found = [at or (rps if now else None) for at, now in zip(found, pays, strict=True)]
            if all(found):
                break
        return BreakEven(*found)


def make_plan(
    search: OfferSearch, demand: Demand, kinds: Sequence[Kind] = KINDS, cards: Sequence[str] = ()
) -> Plan:
    """Raises, with the best that can be had, if nothing meets the target."""
    window = search.model.shape.n_ctx
    if sum(demand.lengths) > window:
        raise UserError(
            f"a prompt of {demand.lengths.prompt_tokens} tokens and {demand.lengths.new_tokens} "
            f"new ones do not fit the model's window of {window}: lower --tokens or --prompt-tokens"
        )
    everything = list(search.offers(kinds, cards))
    offers = [each for each in everything if isinstance(each, Offer)]
    quotes = [Quote(offer, demand, search.market) for offer in offers]
    groups: dict[tuple[Kind | None, str], list[Quote]] = {}
    for quote in quotes:
        groups.setdefault((quote.offer.kind, quote.offer.hardware), []).append(quote)
    refused = {
        each[:2]: each
        for each in reversed(everything)
        if isinstance(each, RuledOut) and each[:2] not in groups
    }
    ruled_out = list(reversed(refused.values()))
    cheapest = (_cheapest(q for q in quotes if q.offer.kind == kind) for kind in KINDS)
    ranked = sorted(filter(None, cheapest), key=lambda quote: quote.budget)
    if not ranked:
        raise UserError(_best_to_be_had(quotes, ruled_out, demand))
    winners = {quote.offer.kind: quote for quote in ranked}
    losers = []
    for group in groups.values():
        offer, winner = group[0].offer, winners.get(group[0].offer.kind)
        if not winner or winner.offer.hardware != offer.hardware:
            losers.append(RuledOut(offer.kind, offer.hardware, _why_not(group, winner)))
    return Plan(search, demand, offers, ranked, losers + ruled_out)


def _cheapest(quotes: Iterable[Quote]) -> Quote | None:
    best, budget = None, math.inf
    for quote in sorted(quotes, key=lambda quote: quote.floor):
        if quote.floor >= budget:
            break
        if quote.budget < budget:
            best, budget = quote, quote.budget
    return best


def _alone_s(quote: Quote) -> float:
    return alone_s(quote.offer.speeds.slow, quote.demand.lengths)


def _why_not(group: list[Quote], winner: Quote | None) -> str:
    quickest = min(group, key=_alone_s)
    target_s = quickest.demand.p95_s
    if winner and _alone_s(quickest) <= target_s:
        least = min(each.floor for each in group)
        if min(each.lowest for each in group) <= winner.budget:
            best = _cheapest(group)
            if best and best.month.overlaps(winner.month):
                return f"a tie at ${span(*best.month, dollars=True)}, but ranked lower"
            least = best.budget if best else math.inf
        if least < math.inf:
            return f"dearer, at ${money(least)} or more if it proves slow"
    best_s = alone_s(quickest.offer.unshared, quickest.demand.lengths)
    if _alone_s(quickest) <= target_s:
        return "too slow once requests overlap"
    verdict = "too slow" if best_s > target_s else "may be too slow"
    return (
        f"{verdict}: {span(min(best_s, _alone_s(quickest)), _alone_s(quickest))} s for one request"
    )


def _best_to_be_had(quotes: list[Quote], ruled_out: list[RuledOut], demand: Demand) -> str:
    if not quotes:
        reasons = "".join(f"\n  {each.hardware}: {each.reason}" for each in ruled_out)
        return f"none of the options asked for can run this model{':' * bool(reasons)}{reasons}"
    best = min(quotes, key=_alone_s)
    offer, p95 = best.offer, best.best_p95
    advice = "fewer --tokens"
    if p95.low <= demand.p95_s:
        advice += ", or measure it with `gpt2run bench` and pass --bench"
    return (
        f"nothing is sure to meet a p95 of {demand.p95_s:g} s. The best is {span(*p95)} s "
        f"({offer.speeds.basis}), from {offer.kind} with {offer.hardware} at a light load. Ask for "
        f"--p95 {round_up(p95.high):g} or {advice}."
    )
