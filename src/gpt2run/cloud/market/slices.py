"""How a card divides into MIG slices, what that strands, and what each slice costs."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from gpt2run.cloud.market.tables import CardSpec

PRICE_UNITS = 10_000  # hourly charges are whole hundredths of a cent


class Profile(NamedTuple):
    name: str
    compute: int
    memory_gb: int

    @classmethod
    def parse(cls, name: str) -> "Profile | None":
        match = re.search(r"([1-9])g\.([1-9][0-9]{0,3})gb", name)
        return cls(match[0], int(match[1]), int(match[2])) if match else None

    def count_on(self, card: CardSpec) -> int:
        return min(card.compute_units // self.compute, card.memory_gb // self.memory_gb)


def profiles_of(card: CardSpec) -> list[Profile]:
    parsed = map(Profile.parse, card.profiles)
    return [profile for profile in parsed if profile and profile.count_on(card)]


def stranded(card: CardSpec, slices: Sequence[Profile]) -> tuple[int, int]:
    """The compute units and the gigabytes that are in none of these slices."""
    return (
        card.compute_units - sum(each.compute for each in slices),
        card.memory_gb - sum(each.memory_gb for each in slices),
    )


def vacancies(card: CardSpec, slices: Sequence[Profile]) -> list[Profile]:
    """The slices that would still fit: more of the same, or else of the card's smallest."""
    fillers = slices[:1] if len(set(slices)) == 1 else profiles_of(card)[:1]
    compute, memory_gb = stranded(card, slices)
    return [
        filler
        for filler in fillers
        for _ in range(min(compute // filler.compute, memory_gb // filler.memory_gb))
    ]


def apportion(price: float, weights: Sequence[float]) -> list[float]:
    """Shares that add up to the price even as printed: the largest remainders are rounded up."""
    units = round(price * PRICE_UNITS)
    exact = [units * weight / sum(weights) for weight in weights]
    shares = [int(each) for each in exact]
    by_remainder = sorted(range(len(exact)), key=lambda index: shares[index] - exact[index])
    for index in by_remainder[: units - sum(shares)]:
        shares[index] += 1
    return [share / PRICE_UNITS for share in shares]
