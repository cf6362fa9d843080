"""The load to plan for, from the words that people use for it, such as `300/day`."""

import math
import re
from typing import NamedTuple

from gpt2run.cloud.market.market import HOURS_A_MONTH
from gpt2run.cloud.plan.latency import Lengths
from gpt2run.console.wording import excerpt
from gpt2run.errors import UserError

DAY_S, MONTH_S = 24 * 3600, HOURS_A_MONTH * 3600
LEAST_RPS, MOST_RPS = 1e-6, 10**5
_UNITS = {
    1: ("s", "sec", "second"),
    60: ("min", "minute"),
    3600: ("h", "hr", "hour"),
    DAY_S: ("d", "day"),
    7 * DAY_S: ("w", "week"),
    MONTH_S: ("mo", "month"),
}
_SECONDS = {name: seconds for seconds, names in _UNITS.items() for name in names}
_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6}
_NUMBER = r"[0-9]{1,3}(?:,[0-9]{3}){1,4}|[0-9]{1,12}(?:\.[0-9]{1,12})?"
_TRAFFIC = re.compile(rf"({_NUMBER})([km]?)\s*(?:/|per |an? |in )\s*({_NUMBER})?\s*([a-z]+?)s?")


class Traffic(NamedTuple):
    """A number of requests in a period."""

    requests: float
    seconds: float

    @classmethod
    def parse(cls, text: str, flag: str) -> "Traffic":
        found = _TRAFFIC.fullmatch(text.strip().lower())
        if not found or found[4] not in _SECONDS:
            raise UserError(
                f"{flag}: expected requests in a second, minute, hour, day, week or month, as "
                f"300/day or 20k/2h; got {excerpt(text)}"
            )
        count, periods = (float((number or "1").replace(",", "")) for number in found.group(1, 3))
        traffic = cls(count * _MULTIPLES[found[2]], periods * _SECONDS[found[4]])
        if not traffic.seconds or not LEAST_RPS <= traffic.rps <= MOST_RPS:
            raise UserError(
                f"{flag}: expected from 3 requests a month to {MOST_RPS:,} a second; got "
                f"{excerpt(text)}"
            )
        return traffic

    @property
    def rps(self) -> float:
        return self.requests / self.seconds

    def busy_rps(self, busy_hours: float) -> float:
        """A count for a day or more is a total, which all arrives in the busy hours."""
        return self.rps * 24 / busy_hours if self.seconds >= DAY_S else self.rps


class Demand(NamedTuple):
    rps: float
    lengths: Lengths
    p95_s: float
    busy_hours: float = 24  # in a day; there is no load in the others
    spike: Traffic | None = None  # once a month, on top of the rest

    @property
    def peak_rps(self) -> float:
        return self.rps + (self.spike.rps if self.spike else 0)

    @property
    def requests_a_month(self) -> float:
        return self._steady_requests + (self.spike.requests if self.spike else 0)

    def cold_starts_a_month(self, idle_s: float) -> float:
        """The steady requests that come after a pause of `idle_s`, and each day's first."""
        after_pauses = self._steady_requests * math.exp(-self.rps * idle_s)
        mornings = MONTH_S / DAY_S if (24 - self.busy_hours) * 3600 > idle_s else 0
        return min(self._steady_requests, after_pauses + mornings)

    @property
    def _steady_requests(self) -> float:
        return self.rps * MONTH_S * self.busy_hours / 24
