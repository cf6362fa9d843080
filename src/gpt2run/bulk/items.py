"""Asks a model for items until it has enough that are whole and new."""

import hashlib
import json
import random
import secrets
from collections import Counter, deque
from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from gpt2run.bulk.spread import Spread
from gpt2run.console.wording import counted, excerpt
from gpt2run.errors import UserError
from gpt2run.library.reply import Reply
from gpt2run.text.items.formats import TEXT, WHOLE_ITEM, Format, Row, Text, written_columns
from gpt2run.text.template import Template

# Replies are taken in order, so that a seed repeats. With this many batches asked for, a long
# item at the front does not leave the batch short.
BATCHES_AHEAD = 8
_ENDINGS = ("truncate", "stop", "regex")
_ADVICE = {
    "repeated": "Raise --temperature, or train on more examples.",
    "unfinished": "Raise --length or the template's length, or train for longer.",
    "filtered": "The template's rules refuse most of what this model writes.",
    "empty": "Check that the prompt and the end marker are those that the model was trained on.",
}


@dataclass(frozen=True)
class Recipe:
    """What every item is asked for with, and the columns that it has."""

    template: Template
    fields: Mapping[str, Any]

    @property
    def groups(self) -> list[str]:
        return self.template.groups or Template(pattern=self._own("regex")).groups

    @property
    def columns(self) -> list[str]:
        written = written_columns(self.template, self.groups)
        return list(dict.fromkeys([*self.template.fields, *written]))

    @property
    def spread_over(self) -> dict[str, list[str]]:
        rules = self.template.fields.items()
        return {name: r.allowed for name, r in rules if r.allowed and not self.fields.get(name)}

    def flaw(self, chosen: Row, reply: Reply) -> str | None:
        if reply.finish_reason == "content_filter":
            return "filtered"
        if reply.finish_reason not in (("stop",) if self._has_an_end else ("stop", "length")):
            return "unfinished"
        if self.groups and reply.fields is None:
            return "unfinished"
        given = {name: value for name, value in {**self.fields, **chosen}.items() if value}
        opening = self.template.reply.format_map(self.template.accept(given))
        return "empty" if reply.text.strip() in ("", opening.strip()) else None

    def row(self, chosen: Row, reply: Reply) -> Row:
        given = {**self.fields, **chosen}
        row = {n: rule.accept(n, given.get(n) or "") for n, rule in self.template.fields.items()}
        if not self.groups:
            return row | {self.columns[-1]: reply.text.strip()}
        return row | {name: ((reply.fields or {}).get(name) or "").strip() for name in self.groups}

    @property
    def _has_an_end(self) -> bool:
        """If not, the length is the only end that an item can have."""
        is_json = (self._own("response_format") or {}).get("type", "text") != "text"
        return bool(is_json or self.template.has_an_end or any(map(self._own, _ENDINGS)))

    def _own(self, name: str) -> Any:
        """A request field, unless the template has taken its name."""
        return None if name in self.template.fields else self.fields.get(name)


class Sieve:
    """Lets each item through once, whatever its letter case and spacing."""

    def __init__(
        self, unique: str | None, recipe: Recipe, format: Format, rows: Sequence[Row]
    ) -> None:
        if unique not in (None, WHOLE_ITEM, *recipe.columns):
            raise UserError(
                f"--unique: the items have no field {excerpt(unique)}; "
                f"they have {', '.join(recipe.columns)}"
            )
        if rows and unique not in (None, WHOLE_ITEM, *format.columns):
            raise UserError(
                f"--unique: a text file does not say what its items' {unique} was; "
                "write to a .csv or .jsonl file"
            )
        self._columns = format.columns if unique == WHOLE_ITEM else [unique] if unique else []
        self._seen = set(map(self._key, rows))

    def admits(self, row: Row) -> bool:
        if self._columns and self._key(row) in self._seen:
            return False
        self._seen.add(self._key(row))
        return True

    def _key(self, row: Row) -> tuple[str, ...]:
        return tuple(" ".join(row.get(name, "").casefold().split()) for name in self._columns)


def make_items(
    generate: Callable[[Mapping[str, Any]], Reply],
    max_batch: int,
    recipe: Recipe,
    format: Format,
    rows: Sequence[Row],
    count: int,
    unique: str | None,
) -> Generator[Row, None, None]:
    """`count` more items, for a file that already has `rows`."""
    sieve, chance = Sieve(unique, recipe, format, rows), _chance(recipe.fields.get("seed"), rows)
    spread = Spread(recipe.spread_over, rows, chance)
    asked: deque[tuple[Row, Future[Reply]]] = deque()
    flaws: Counter[str] = Counter()  # since the last item
    made = tried = 0
    pool = ThreadPoolExecutor(max_batch + min(max_batch, 32), "gpt2run-item")
    try:
        while made < count:
            wanted = min(count - made, BATCHES_AHEAD * max_batch)
            if not recipe.spread_over:  # where spare attempts would upset the shares
                likely_needed = (count - made) * (tried + 1) // (made + 1)
                wanted = max(wanted, min(likely_needed, max_batch))
            while len(asked) < wanted:
                chosen = spread.choose()
                fields = {**recipe.fields, **chosen, "seed": chance.getrandbits(63)}
                asked.append((chosen, pool.submit(generate, fields)))
            chosen, future = asked.popleft()
            reply, tried = future.result(), tried + 1
            row = recipe.row(chosen, reply)
            if isinstance(format, Text):
                row[TEXT] = reply.text.strip()
            if flaw := recipe.flaw(chosen, reply) or (None if sieve.admits(row) else "repeated"):
                flaws[flaw] += 1
                spread.miss(chosen)
                if spread.exhausted:
                    raise UserError(_giving_up(made, count, flaws))
            else:
                made += 1
                flaws.clear()
                spread.hit(chosen)
                yield row
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _chance(seed: object, rows: Sequence[Row]) -> random.Random:
    """The seeds depend on what the file holds, so a second run does not repeat the first."""
    if seed in (None, -1):
        return random.Random(secrets.randbits(128))
    return random.Random(hashlib.sha256(json.dumps([seed, rows]).encode()).digest())


def _giving_up(made: int, count: int, flaws: Counter[str]) -> str:
    causes = ", ".join(f"{number} {flaw}" for flaw, number in flaws.most_common())
    return (
        f"gave up after {made} of {counted(count, 'item')}, since the last "
        f"{counted(flaws.total(), 'attempt')} gave nothing new ({causes}). "
        + _ADVICE[flaws.most_common(1)[0][0]]
    )
