"""Which items are asked for and kept, with a model whose output follows from the seed."""

import threading
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2run.bulk.items import Recipe, make_items
from gpt2run.errors import UserError
from gpt2run.library.reply import Reply
from gpt2run.text.items.formats import JsonLines, Text
from gpt2run.text.template import Rule, Template

TEMPLATE = Template(
    prompt="{style} {size}:",
    pattern=r"(?P<name>\w+) (?P<note>\w+)",
    fields={"style": Rule(allowed=["a", "b", "c"]), "size": Rule(allowed=["s", "l"])},
)


def reply(name, note="n", reason="stop"):
    fields = {"name": name, "note": note} if reason == "stop" else None
    return Reply._of(
        {
            "text": f"{name} {note}",
            "finish_reason": reason,
            "fields": fields,
            "seed": 0,
            "usage": {},
        }
    )


def flawed(fields):
    seed = fields["seed"]
    return reply(f"n{seed}", reason=["stop", "length", "content_filter"][seed % 3])


def items(generate, count, unique=None, rows=(), format=None, **fields):
    recipe = Recipe(TEMPLATE, {"seed": 1} | fields)
    format = format or JsonLines(recipe.columns)
    return list(make_items(generate, 4, recipe, format, rows, count, unique))


@settings(max_examples=25)
@given(st.integers(0, 99), st.integers(1, 20), st.integers(1, 20))
def test_runs_add_whole_items_evenly_and_never_repeat_a_seed(seed, first, second):
    rows = items(flawed, first, seed=seed)
    assert rows == items(flawed, first, seed=seed)
    rows += items(flawed, second, rows=rows, seed=seed)
    assert len({row["name"] for row in rows}) == first + second
    assert all(int(row["name"][1:]) % 3 == 0 for row in rows)
    for name, rule in TEMPLATE.fields.items():
        shares = [sum(row[name] == value for row in rows) for value in rule.allowed]
        assert max(shares) - min(shares) <= 1


def test_a_batch_is_asked_for_at_once():
    batch = threading.Barrier(4, timeout=60)
    assert len(items(lambda fields: reply(f"n{batch.wait()}"), 8)) == 8


def test_a_field_that_is_set_is_not_spread():
    assert {row["style"] for row in items(flawed, 6, style=" B")} == {"b"}


def test_unique_in_a_field_gives_up_when_its_values_run_out():
    def five_names(fields):
        return reply(f"N{fields['seed'] % 5}", str(fields["seed"]))

    assert len(items(five_names, 20, "*")) == 20
    rows = [{"style": "a", "size": "s", "name": "n0", "note": ""}]
    names = sorted(row["name"] for row in items(five_names, 4, "name", rows))
    assert names == ["N1", "N2", "N3", "N4"]
    with pytest.raises(UserError, match=r"gave up after 4 of 5 items.*\d+ repeated"):
        items(five_names, 5, "name", rows)


def test_a_value_that_gives_nothing_is_passed_over(caplog):
    rows = items(lambda f: reply("same" if f["style"] == "a" else str(f["seed"])), 21, "name")
    assert Counter(row["style"] for row in rows) == {"a": 1, "b": 10, "c": 10}
    assert "nothing new for style 'a'" in caplog.text


def test_a_unique_field_must_be_known():
    with pytest.raises(UserError, match="they have style, size, name, note"):
        items(flawed, 1, "title")
    with pytest.raises(UserError, match="a text file does not say"):
        items(flawed, 1, "name", [{"text": "x"}], Text())


def test_an_item_that_is_only_its_opening_is_empty():
    fields = {"name": Rule(), "style": Rule(allowed=["a"])}
    recipe = Recipe(
        Template("{name}{style}", "{name} ({style}):", "|", fields=fields), {"name": "Ada"}
    )
    only, more = (replace(reply("", ""), text=f"Ada (a):{rest}") for rest in (" ", " sings"))
    assert [recipe.flaw({"style": "a"}, each) for each in (only, more)] == ["empty", None]
