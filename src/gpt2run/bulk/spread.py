"""Chooses the fields' values for each attempt, so that the items kept are spread evenly."""

import logging
import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from gpt2run.console.wording import excerpt
from gpt2run.text.items.formats import Row

log = logging.getLogger(__name__)

# Attempts in a row that give nothing: before a value is passed over, and before all of them are.
PATIENCE, MOST_PATIENCE = 200, 2000


class Spread:
    def __init__(
        self, allowed: Mapping[str, Sequence[str]], rows: Iterable[Row], chance: random.Random
    ) -> None:
        self._open = {name: list(values) for name, values in allowed.items()}
        self._chance = chance
        # By field and value: the items that are kept or under way, and the misses in a row.
        self._held = Counter(pair for row in rows for pair in row.items() if pair[0] in allowed)
        self._misses: Counter[tuple[str, str]] = Counter()
        self.misses_in_a_row = 0

    @property
    def exhausted(self) -> bool:
        patience = MOST_PATIENCE if self._open else PATIENCE
        return self.misses_in_a_row >= patience or not all(self._open.values())

    def choose(self) -> Row:
        """Each field's rarest value. Ties are drawn, or two fields would move in step."""
        chosen = {name: self._rarest(name) for name in self._open}
        self._held.update(chosen.items())
        return chosen

    def hit(self, chosen: Row) -> None:
        self.misses_in_a_row = 0
        for pair in chosen.items():
            del self._misses[pair]

    def miss(self, chosen: Row) -> None:
        self.misses_in_a_row += 1
        self._held.subtract(chosen.items())
        if any(value not in self._open[name] for name, value in chosen.items()):
            return
        self._misses.update(chosen.items())
        for name, value in chosen.items():
            if self._misses[name, value] >= PATIENCE:
                log.warning("The model gives nothing new for %s %s", name, excerpt(value))
                self._open[name].remove(value)
                # The other fields' values missed because they were tried with this one.
                self._misses = Counter({p: n for p, n in self._misses.items() if p[0] == name})

    def _rarest(self, name: str) -> str:
        fewest = min(self._held[name, value] for value in self._open[name])
        return self._chance.choice([v for v in self._open[name] if self._held[name, v] == fewest])
