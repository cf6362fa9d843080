"""The items that a site's owner has chosen, without those that were taken back."""

import random
from collections.abc import Mapping
from functools import cached_property

from gpt2run.host.turns import in_turns
from gpt2run.text.items.curated import item_of_row, read_rows
from gpt2run.text.items.formats import Row
from gpt2run.text.items.item import Item
from gpt2run.text.items.withdrawal import is_withdrawn
from gpt2run.text.template import Template

RANDOM_TRIES = 20


class Gallery:
    """Checking every row takes time, so that waits until all of them are needed."""

    def __init__(self, model: str, template: Template, data: bytes) -> None:
        self._model, self._template = model, template
        self._rows = read_rows(template, data)

    def item(self, row: Row) -> Item:
        return item_of_row(self._model, self._template, row)

    def filters(self, wanted: Mapping[str, str]) -> dict[str, str]:
        """The values that are wanted for the template's fields. `page` is a page's number."""
        names = [name for name in self._template.fields if name != "page"]
        return {name: value for name in names if (value := wanted.get(name, "").strip())}

    def rows(self, wanted: Mapping[str, str]) -> list[Row]:
        """In the file's order."""
        return self._having(wanted, self._standing)

    def random(self, wanted: Mapping[str, str]) -> Item | None:
        rows = self._having(wanted, self._rows)
        for row in random.sample(rows, min(RANDOM_TRIES, len(rows))):
            if not is_withdrawn(item := self.item(row), self._template):
                return item
        return self.item(random.choice(rows)) if (rows := self.rows(wanted)) else None

    def __contains__(self, item: Item) -> bool:
        return item.id in self._ids

    @cached_property
    def _standing(self) -> list[Row]:
        if not (self._template.banned or self._template.withdrawn):
            return self._rows
        rows = in_turns(self._rows, _size)
        return [row for row in rows if not is_withdrawn(self.item(row), self._template)]

    @cached_property
    def _ids(self) -> set[str]:
        return {self.item(row).id for row in in_turns(self._rows, lambda row: _size(row) // 4)}

    def _having(self, wanted: Mapping[str, str], rows: list[Row]) -> list[Row]:
        for name, value in self.filters(wanted).items():
            folded = value.casefold()
            rows = [row for row in rows if row.get(name, "").strip().casefold() == folded]
        return rows


def _size(row: Row) -> int:
    return sum(map(len, row.values()))
