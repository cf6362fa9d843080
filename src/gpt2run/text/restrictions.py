"""What each model's template forbids, in a form that is small enough to keep on a service.

`gpt2run deploy` writes this record, and both it and the server refuse a template that forbids less.
"""

import base64
import hashlib
from collections.abc import Collection, Iterable, Mapping

import msgspec

from gpt2run.errors import UserError
from gpt2run.text.template import Bounds, Template

# A number is an upper limit. A string holds a short hash for each entry that must stay, and
# without any it says only that the rule must exist.
Restrictions = dict[str, int | float | str]
Record = dict[str, Restrictions]  # by model

GIVEN = "--template"
HASH_LETTERS = 5
MOST_HASHES = 1000  # A longer list has one hash, so any change to it counts as a loss.


def restrictions_of(template: Template | None, is_given: bool = False) -> Restrictions:
    """`is_given` says that the template came from `--template`, and not with its model."""
    if not template:
        return {}
    lists: dict[str, Iterable[str]] = {
        "banned": (word.casefold() for word in template.banned),
        "pattern": filter(None, [template.pattern]),
        "novel": template.novel,
        "page.withdrawn": template.withdrawn,
    }
    limits: dict[str, float | None] = {
        "length": template.length,
        "max_copied_words": template.max_copied_words,
    }
    present = {
        "template": True,
        GIVEN: is_given,
        "refusal of a prefix": not template.takes_prefix,
        "page.live = false": not template.site.live,
        "sampling": template.sampling is not None,
    }
    for name, rule in template.fields.items():
        present[f"fields.{name}.allowed"] = bool(rule.allowed)
        lists[f"fields.{name}.refused"] = rule.refused
        lists[f"fields.{name}.refused_within"] = rule.refused_within
        limits[f"fields.{name}.max_length"] = rule.max_length
    for name, value in (template.sampling or {}).items():
        present[f"sampling.{name} as a fixed value"] = not isinstance(value, Bounds)
        limits[f"sampling.{name}"] = value.max if isinstance(value, Bounds) else value
    found: Restrictions = {name: "" for name, holds in present.items() if holds}
    found |= {name: limit for name, limit in limits.items() if limit is not None}
    return found | {name: text for name, each in lists.items() if (text := _hashes(each))}


def without_hashes(restrictions: Restrictions) -> Restrictions:
    """What callers may see. A short hash would give a banned word away."""
    return {name: "" if isinstance(each, str) else each for name, each in restrictions.items()}


def required_of(name: str, names: Collection[str], record: Record) -> list[Restrictions]:
    """A model with a new name takes the place of those that have gone, and so their rules too."""
    if name in record:
        return [record[name]]
    return [restrictions for gone, restrictions in record.items() if gone not in names]


def require_kept(name: str, now: Restrictions, required: Iterable[Restrictions]) -> None:
    lost = {key: None for old in required for key in old if _is_looser(now.get(key), old[key])}
    if not lost:
        return
    loss = f"would have looser rules than it had: {', '.join(lost)}"
    if "template" in lost:
        loss = "would be left without its template"
    elif GIVEN in lost:
        loss = "would lose the template that --template gave it, and fall back on its own"
    raise UserError(
        f"the model {name} {loss}. Give `gpt2run deploy` the --template to keep, or --drop-rules "
        "if this is meant."
    )


def write_record(record: Mapping[str, Restrictions]) -> str:
    return msgspec.json.encode(record).decode()


def read_record(text: str | None) -> Record:
    try:
        return msgspec.json.decode(text or "{}", type=Record)
    except msgspec.DecodeError as error:
        raise UserError(f"--required-rules is not what `gpt2run deploy` wrote: {error}") from None


def _is_looser(now: float | str | None, old: float | str) -> bool:
    if isinstance(now, str) and isinstance(old, str):
        return not _split(old) <= _split(now)
    return now is None or isinstance(now, str) or isinstance(old, str) or now > old


def _hashes(entries: Iterable[str]) -> str:
    unique = sorted(set(entries))
    if len(unique) > MOST_HASHES:
        unique = ["\n".join(unique)]
    digests = (hashlib.sha256(each.encode(errors="replace")).digest() for each in unique)
    return "".join(sorted(base64.b64encode(each)[:HASH_LETTERS].decode() for each in digests))


def _split(hashes: str) -> set[str]:
    return {hashes[at : at + HASH_LETTERS] for at in range(0, len(hashes), HASH_LETTERS)}
