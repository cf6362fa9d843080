import csv
import re
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2run.constraints.pattern import Pattern, byte_tokenizer
from gpt2run.constraints.types import Source
from gpt2run.errors import UserError
from gpt2run.text.corpus_index import CorpusIndex
from gpt2run.text.template_file import bundled_template, read_template
from gpt2run.text.tokenizer import Tokenizer
from gpt2run.training.corpus import START_OF_TEXT, Corpus, read_corpus
from gpt2run.training.examples import SPELT_OUT
from gpt2run.training.row_format import RowFormat
from gpt2run.training.row_template import Markers, row_template
from gpt2run.training.runs.folder import RunFolder
from gpt2run.training.runs.history import History
from tests.support.checkpoints import read
from tests.support.training import write_table

ROWS = [
    ("Fire (hot)" if n % 3 else "Ice", f"Orb no. {n}", f'It\'s "é" <{n}>\nand more', n * 7, "S-M")
    for n in range(30)
]


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer(read(tiny_model).vocabulary)


@pytest.fixture
def table(tmp_path):
    with (path := tmp_path / "items.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("Style", "Item name", "text", "length", "size"), *ROWS])
    return path


def written(table, form, tokenizer, resuming=False):
    corpus = read_corpus(table, format=form)
    text = row_template(corpus, SPELT_OUT, tokenizer, 1024, "magic_orbs").text
    RunFolder(table.parent, mock.Mock(), History(form, 0), int(resuming)).begin(corpus, text)
    index = CorpusIndex((table.parent / "corpus.bin").read_bytes())
    return corpus, read_template(table.parent / "template.toml"), index


@pytest.mark.parametrize(
    ("form", "asked"),
    [
        ("{style}: {Item name} | {text}", ["style"]),
        (r"[{style}/{size}]\n{text} ~ {length}$", ["style", "size"]),
        ("{{name}} {Item name} -- {style} & {text}", []),
        ("{text}", []),
    ],
)
def test_the_template_gives_every_row_back(form, asked, table, tokenizer):
    corpus, template, index = written(table, form, tokenizer)
    assert list(template.fields) == asked
    pattern = Pattern(Source(template.pattern), byte_tokenizer())
    for at, row in enumerate(corpus.texts):
        cells = {name: values[at] for name, values in corpus.values.items()}
        filled = template.fill(cells)
        assert filled.prompt == START_OF_TEXT + filled.opening and row.startswith(filled.opening)
        new = row.removeprefix(filled.opening)
        groups = re.fullmatch(template.pattern, new).groupdict()
        assert groups | {name: cells[name] for name in asked} == cells
        assert pattern.read(new, is_whole=True) and index.has_row(row)
        assert len(tokenizer.encode(new + template.end)) <= template.length


def test_resuming_keeps_edits_and_the_hashes_of_removed_rows(table, tokenizer):
    form = "{style}: {Item name}"
    _, template, _ = written(table, form, tokenizer)
    assert (template.novel, template.fields["style"].default) == (["Item_name"], "Fire (hot)")
    path = table.parent / "template.toml"
    path.write_text('banned = ["orb"]\n' + path.read_text())
    table.write_text("style,Item name\nIce,Wand\n")
    _, template, index = written(table, form, tokenizer, resuming=True)
    assert template.banned == ["orb"]
    assert index.has_value("Item_name", "Wand") and index.has_value("Item_name", "Orb no. 4")


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ("{stile}: {text}", "names 'stile', and .* has the columns"),
        ("{style}{text}", "nothing before"),
        ("{text} {text}", "twice"),
        ("style: text", "names no column"),
        ("{text", "write a brace as two"),
        ("{text:>9}", "only a column's name"),
        ("{text}<|endoftext|>", "added for you"),
    ],
)
def test_a_wrong_format_is_explained(form, message, table):
    with pytest.raises(UserError, match=message):
        read_corpus(table, format=form)


def test_a_value_typed_in_another_case_is_no_further_choice(table, tokenizer):
    table.write_bytes(table.read_bytes().replace(b"Ice", b"ICE", 1))
    _, template, _ = written(table, "{style}: {text}", tokenizer)
    assert template.fields["style"].allowed == ["Fire (hot)", "Ice"]
    assert template.fill({"style": "Ice"}).opening == "Ice:"


def test_the_examples_template_refuses_what_a_short_run_writes(tmp_path, tokenizer):
    table = tmp_path / "potions.csv"
    table.write_bytes((Path(__file__).parents[2] / "examples/potions.csv").read_bytes())
    _, template, index = written(table, "{style}: {name}. {description}", tokenizer)
    assert re.fullmatch(template.pattern, " Moth Tea. Warms you, and the dog's bed.")
    for wrong in (
        " Cursed: Ectoplasm. Throws a stone.",
        " Invisibility. Restores your heart. Healing: Regicide. Grows up.",
        " Water Draught. Washes your fingers cold.|endoftext|> ",
        " Water Draught. Washes your fingers cold. ",
        " Water Draught. Washes your",
    ):
        assert not re.fullmatch(template.pattern, wrong)
    assert template.novel == ["name", "description"]
    assert index.has_value("description", "Makes you whistle whenever you get warm.")
    assert template.page.title == "Magic orbs"


CELLS = st.text("ab .!?:|<-\n]^", max_size=12).map(str.strip)


@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5),
    st.sampled_from(["", ".", "!"]),
    st.sampled_from(["{x}: {y}", "{x} {y}.", "[{x}] - {y}", r"{x}\n{y}", "{x}. {y}"]),
)
def test_every_row_gets_its_own_cells_back_or_is_named(tokenizer, rows, stop, text):
    form, cells = RowFormat.parse(text), [{"x": x + stop, "y": y + stop} for x, y in rows]
    values = {name: [row[name] for row in cells] for name in "xy"}
    corpus = Corpus([form.join(row.values()) for row in cells], format=form, values=values)
    made = row_template(corpus, SPELT_OUT, tokenizer, 1024, "run")
    template = bundled_template({"template.toml": made.text.encode()}, "run")
    Pattern(Source(template.pattern, partial_groups=True), byte_tokenizer())
    for at, (row, joined) in enumerate(zip(cells, corpus.texts, strict=True)):
        found = re.fullmatch(template.pattern, joined.removeprefix(template.reply.format_map(row)))
        assert bool(found and row | found.groupdict() == row) == (at not in made.misfits)
        if not re.search(r"\W", row["x"] + row["y"]) and all(row.values()) and len(rows) == 1:
            assert at not in made.misfits


def test_the_examples_template_looks_as_the_docs_show_it(tokenizer):
    top = Path(__file__).parents[2]
    corpus = read_corpus(top / "examples/potions.csv", format="{style}: {name}. {description}")
    text = row_template(corpus, Markers(*["<|endoftext|>"] * 2), tokenizer, 1024, "potions").text
    shown = re.search(
        r"```toml\n(.*?)```", (top / "docs/reference/fine-tuning.md").read_text(), re.DOTALL
    )[1]
    varying = r"(?m)^(#|length = ).*\n"  # the length depends on the tokenizer
    assert re.sub(varying, "", text) == re.sub(varying, "", shown)


@pytest.mark.parametrize("odd", ['"', "'", "\\", "\\'", "\x1b", "\x7f", "\u2028", "#", "猫"])
def test_any_character_of_a_format_survives_in_the_template(odd, table, tokenizer):
    _, template, _ = written(table, f"{odd} {{style}}: {{Item name}} {odd}!", tokenizer)
    assert template.reply == f"{odd} {{style}}:"
    assert re.fullmatch(template.pattern, f" Orb no. 1 {odd}!")


FIXTURES = Path(__file__).parents[1] / "fixtures"


def made_for(path, form, tokenizer):
    return row_template(read_corpus(path, format=form), SPELT_OUT, tokenizer, 1024, "run")


def test_names_are_protected_whatever_their_header(tokenizer):
    made = made_for(FIXTURES / "fixed-tail.csv", "{Gang}: {Gericht} ({Zeit} Minuten)", tokenizer)
    assert made.template.novel == ["Gericht"]
    assert "Gericht: the model writes text, and never a training row's" in made.decisions


def test_an_abbreviation_does_not_end_a_name(tokenizer):
    form = "{style}: {name}. {description}"
    made = made_for(FIXTURES / "cases/split-abbreviation.csv", form, tokenizer)
    assert made.misfits == []
    assert re.fullmatch(made.template.pattern, " Mt. Elm. Rises. Falls.")["name"] == "Mt. Elm"


def test_a_name_that_is_misread_is_named_and_still_protected(tmp_path, tokenizer):
    rows = [(f"Tea {n}", f"Warm - or {n}") for n in "abcdefgh"] + [("Gin - Dry", "Cold")]
    table, form = write_table(tmp_path / "a.csv", [("name", "use"), *rows]), "{name} - {use}"
    corpus, _, index = written(table, form, tokenizer)
    assert [corpus.rows[at] for at in made_for(table, form, tokenizer).misfits] == [
        "Gin - Dry - Cold"
    ]
    assert index.has_value("name", "Gin") and index.has_value("name", "Gin - Dry")


def test_one_odd_row_removes_no_rule(tmp_path, tokenizer):
    rows = [(f"Film {n}", f"A tale of {n}." + '"' * (n % 9 == 0)) for n in range(200)]
    rows[7], rows[8] = ("Odd", "Two\nlines."), ("Odder", "No end")
    table = write_table(tmp_path / "a.csv", [("title", "plot"), *rows])
    made = made_for(table, "{title}: {plot}", tokenizer)
    assert len(made.misfits) == 2
    for wrong in ("A: B.\nC.", "A: B", "A: B. C: D."):
        assert not re.fullmatch(made.template.pattern, wrong)


def test_numbers_stay_numbers_though_one_cell_is_empty(tmp_path, tokenizer):
    text = (FIXTURES / "cases/numbers-decimal.csv").read_text().replace("9.99", "")
    (table := tmp_path / "a.csv").write_text(text)
    pattern = made_for(table, "{name}: {price}", tokenizer).template.pattern
    assert re.fullmatch(pattern, "Red: 3.20")
    assert not any(re.fullmatch(pattern, f"Red: {each}") for each in ("3.2.00", "cheap", "3."))


@pytest.mark.parametrize(
    ("columns", "names"),
    [
        (["Stück", "Größe", "Erklärung"], ["Stück", "Größe", "Erklärung"]),
        (["Род вина", "名字", "Gro\u0308ße"], ["Род_вина", "名字", "Größe"]),
        (["Price ($)", "Price (€)", "2nd"], ["Price", "Price_2", "column_2nd"]),
    ],
)
def test_columns_keep_their_own_names(columns, names):
    assert list(RowFormat.parse(" | ".join(f"{{{each}}}" for each in columns)).columns) == names


def test_a_column_without_a_selector_is_told_why(tmp_path, tokenizer):
    rows = [(f"Genre {n % 50}", f"Film {n}") for n in range(200)]
    table = write_table(tmp_path / "a.csv", [("genres", "title"), *rows])
    first, _ = made_for(table, "{genres}: {title}", tokenizer).decisions
    assert "no selector: it has 50 values. For a selector, group them into at most 40" in first
