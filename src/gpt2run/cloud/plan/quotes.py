"""How many of an offer a load takes, and what they cost."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gpt2run.cloud.market.market import HOURS_A_MONTH, Market
from gpt2run.cloud.plan.latency import Container, Lengths, alone_s, full_rate, p95_s
from gpt2run.cloud.plan.offers import Offer
from gpt2run.cloud.plan.speed import Speed

# The loads at which a container is tried, as shares of its full rate. Past the last, a queue grows
# so fast with any error in the speed that no plan should count on it.
LEVELS = (
    0.002,
    0.01,
    0.02,
    0.04,
    0.07,
    0.1,
    0.15,
    0.2,
    0.27,
    0.35,
    0.43,
    0.5,
    0.58,
    0.65,
    0.72,
    0.8,
)


class Demand(NamedTuple):
    rps: float
    lengths: Lengths
    p95_s: float
    busy_hours: float = 24  # in a day; there is no load in the others

    @property
    def requests_a_month(self) -> float:
        return self.rps * 3600 * HOURS_A_MONTH * self.busy_hours / 24


class Range(NamedTuple):
    low: float
    high: float

    def overlaps(self, other: "Range") -> bool:
        return self.low <= other.high and other.low <= self.high


@dataclass(frozen=True)
class Quote:
    """Each figure is worked out when it is first wanted, since most offers need only the floor."""

    offer: Offer
    demand: Demand
    market: Market

    @cached_property
    def floor(self) -> float:
        """What `budget` cannot be below, without simulating a load."""
        slow = self.container(self.offer.speeds.slow)
        return self._cost(self._nodes_at(slow, LEVELS[-1]), slow.speed, upper=True)

    @property
    def lowest(self) -> float:
        """What the low end of `month` cannot be below."""
        fast = self.container(self.offer.speeds.fast)
        return self._cost(self._nodes_at(fast, LEVELS[-1]), fast.speed, upper=False)

    @cached_property
    def nodes(self) -> int | None:
        """Enough for the slow end of the speed's range. None if no number of them is."""
        return self._nodes(self.offer.speeds.slow)

    @cached_property
    def fewest_nodes(self) -> int:
        assert self.nodes
        return min(self.nodes, self._nodes(self.offer.speeds.fast) or self.nodes)

    @cached_property
    def budget(self) -> float:
        """The high end of a month's cost, by which options are ranked."""
        return self._cost(self.nodes, self.offer.speeds.slow, True) if self.nodes else math.inf

    @cached_property
    def month(self) -> Range:
        return Range(self._cost(self.fewest_nodes, self.offer.speeds.fast, False), self.budget)

    @property
    def million_tokens(self) -> Range:
        millions = self.demand.requests_a_month * self.demand.lengths.new_tokens / 1e6
        return Range(self.month.low / millions, self.month.high / millions)

    @cached_property
    def p95(self) -> Range:
        """With `nodes` nodes."""
        assert self.nodes
        rate = self.demand.rps / (self.nodes * self.offer.containers)
        slow = self.container(self.offer.speeds.slow)
        level = self._level(slow)
        assert level
        # That level is a higher rate, so anything above its p95 is the simulation's noise.
        high = min(p95_s(slow, rate), p95_s(slow, level * full_rate(slow)))
        return Range(min(high, p95_s(self.container(self.offer.unshared), rate)), high)

    @property
    def node_tokens_per_s(self) -> Range:
        tokens = self.demand.lengths.new_tokens * self.offer.containers
        fast, slow = self.offer.speeds[:2]
        return Range(*(tokens * full_rate(self.container(speed)) for speed in (slow, fast)))

    @property
    def best_p95(self) -> Range:
        """At the lightest load that is planned for. Its high end is a target that can be met."""
        slow, lengths = self.container(self.offer.speeds.slow), self.demand.lengths
        high = max(alone_s(slow.speed, lengths), p95_s(slow, LEVELS[0] * full_rate(slow)))
        return Range(min(high, alone_s(self.offer.unshared, lengths)), high)

    def container(self, speed: Speed) -> Container:
        return Container(speed, self.offer.service.max_batch, self.demand.lengths)

    def _nodes_at(self, container: Container, level: float) -> int:
        return math.ceil(self.demand.rps / (level * full_rate(container) * self.offer.containers))

    def _nodes(self, speed: Speed) -> int | None:
        level = self._level(container := self.container(speed))
        return self._nodes_at(container, level) if level else None

    def _level(self, container: Container) -> float | None:
        """Bisects for the highest level that meets the target, until the count is settled.

        The levels and their order are fixed, so whatever the simulation's noise, more load or a
        tighter target never takes fewer nodes.
        """
        target_s = self.demand.p95_s
        if alone_s(container.speed, container.lengths) > target_s:
            return None
        met, missed, trial = -1, len(LEVELS), len(LEVELS) // 2 + 2
        while missed - met > 1:
            most, fewest = (self._nodes_at(container, LEVELS[i]) for i in (met, missed - 1))
            if met >= 0 and most == fewest:
                break
            if p95_s(container, LEVELS[trial] * full_rate(container)) <= target_s:
                met = trial
            else:
                missed = trial
            trial = (met + missed + 1) // 2
        return LEVELS[met] if met >= 0 else None

    def _cost(self, nodes: int, speed: Speed, upper: bool) -> float:
        offer, demand, prices = self.offer, self.demand, self.market.prices
        if offer.billing == "request":
            # An instance is billed while it has a request. That is longest if requests never share
            # a step, and shortest if they share them and do not slow each other.
            in_flight = demand.rps * alone_s(speed, demand.lengths)
            active = min(nodes, in_flight) if upper else -nodes * math.expm1(-in_flight / nodes)
            fees = demand.requests_a_month / 1e6 * prices.cloud_run.million_requests
            return active * offer.node_hour * HOURS_A_MONTH * demand.busy_hours / 24 + fees
        on_gke, tables = offer.billing == "node", self.market.hardware
        idle_minutes = (tables.gke if on_gke else tables.cloud_run).idle_minutes
        hours = min(24, demand.busy_hours + idle_minutes / 60 + offer.cold_start_s[upper] / 3600)
        fees = prices.gke.cluster_hour + prices.gke.system_pool_hour if on_gke else 0
        return (nodes * offer.node_hour * hours / 24 + fees) * HOURS_A_MONTH
