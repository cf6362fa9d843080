"""The owner's file of items, as spreadsheets save it, and taking items back."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2run.errors import UserError
from gpt2run.text.filenames import ITEMS_FILE
from gpt2run.text.items.curated import item_of_row, read_rows
from gpt2run.text.items.formats import FORMATS
from gpt2run.text.items.item import make_item
from gpt2run.text.items.tokens import write_token
from gpt2run.text.items.withdrawal import is_withdrawn
from gpt2run.text.restrictions import require_kept, restrictions_of
from gpt2run.text.template import Page, Rule, Template
from gpt2run.text.template_file import read_template

TEMPLATE = """
prompt = "{style}:"
reply = "{style}:"
pattern = ' (?P<name>[^.]+)[.] (?P<use>.+)'
[fields.style]
allowed = ["Silly", "Poison"]
[page]
"""
STYLES = {"style": Rule(allowed=["Silly", "Poison"])}
GOOSE = {"style": "Silly", "name": "Goose Juice", "use": "You honk, café."}


def read(folder, page, **files):
    for name, data in files.items():
        (folder / name.replace("_", ".")).write_bytes(
            data.encode() if isinstance(data, str) else data
        )
    (folder / "t.toml").write_text(TEMPLATE + page)
    return read_template(folder / "t.toml")


def items(template):
    rows = read_rows(template, template.page_files[ITEMS_FILE])
    return [item_of_row("m", template, row) for row in rows]


@pytest.mark.parametrize(
    "data",
    [
        '\ufeffstyle,name,use\r\n"Silly","Goose Juice","You honk, café."\r\n',
        "Style;Name;Use\nSilly;Goose Juice;You honk, café.",
        'use,my notes,name,style,\r,,,,\r"You honk, café.",good!,Goose Juice,Silly,\r , ,,,\r\r',
        "style\tname\tuse\r\nSilly\t Goose Juice \tYou honk, café.\r\n".encode("utf-16"),
    ],
)
def test_a_file_is_read_however_a_spreadsheet_saved_it(tmp_path, data):
    [item] = items(read(tmp_path, 'items = "best.csv"', best_csv=data))
    assert (item.fields, item.title, item.has_visitors_words) == (GOOSE, "Goose Juice", False)


@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\r"), min_size=1).filter(str.strip)
)
def test_what_generate_writes_is_the_item_that_the_site_would_have_made(name):
    for suffix in (".csv", ".jsonl"):
        fields = {"prompt": "{style}", "pattern": "(?P<name>.*)(?P<use>.*)", "fields": STYLES}
        template, format = (
            Template(**fields, page=Page(items=f"a{suffix}")),
            FORMATS[suffix](list(GOOSE)),
        )
        [row] = read_rows(template, (format.header + format.spell(GOOSE | {"name": name})).encode())
        groups = {"name": name, "use": GOOSE["use"]}
        assert item_of_row("m", template, row) == make_item(
            "m", template, {"style": "Silly"}, groups, ""
        )


def test_a_text_file_gives_prose(tmp_path):
    data = f"Silly: One.\nTwo.\n{'=' * 20}\nThree.\n{'=' * 20}\n"
    found = items(read(tmp_path, 'items = "best.txt"', best_txt=data))
    assert [item.text for item in found] == ["Silly: One.\nTwo.", "Three."]


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a_csv", "name,use\nA,b\nC,d,e\n", "a.csv: line 3 has more cells"),
        ("a_csv", 'name,use\n"A\nB",b\nC\n', "line 4 has no cell for use"),
        ("a_csv", "style,name,use\nSilly,A,b\n\nSilly,,\n", "line 4 has no name or use"),
        ("a_csv", 'name,use\nA,b\nC,"d\nE,f\n', "line 3 has a quote that is not closed"),
        ("a_csv", 'name,use\nA,b\n"C","d', "line 3 begins an item that has no end"),
        ("a_csv", "name,use\nA,b\nC,café\n".encode("cp1252"), "not UTF-8 on line 3"),
        ("a_csv", "title,use\nA,b\n", "first line should name the columns name, use"),
        ("a_csv", "name,use\n", "holds no items"),
        ("a_csv", "", "it is empty"),
        pytest.param("a_csv", b"a" * (2**23 + 1), "at most 8 MiB", id="large"),
        ("a_jsonl", '{"name": "A", "use": "b"}\n{"name": "C"}\n', "line 2 should be a JSON object"),
        ("a_jsonl", '{"name": "\\ud800", "use": "b"}\n', "line 1 has half a surrogate"),
        ("a_txt", f"A\n{'=' * 20}\n\nB\n", "line 4 begins an item"),
        ("a_xlsx", b"PK", 'save it as "CSV UTF-8"'),
    ],
)
def test_a_broken_file_is_refused_by_line(tmp_path, name, data, words):
    with pytest.raises(UserError, match=words):
        read(tmp_path, f'items = "{name.replace("_", ".")}"', **{name: data})


@pytest.mark.parametrize(
    ("page", "words"),
    [
        ('items = "gone.csv"', "No such file or directory: .*gone.csv"),
        ("live = false", "`items` must name"),
        ('image = "t.toml"', "expected a PNG"),
        ('accent = "red; }"', "`accent` should be"),
        ('withdrawn = ["Goose Juice"]', "neither a whole link nor an item's id"),
        ('withdrawn = ["https://example.com/i/1abc"]', "neither a whole link"),
        ("[page_files]", "there is no key 'page_files'"),
    ],
)
def test_a_page_that_would_not_do_what_it_says_is_refused(tmp_path, page, words):
    with pytest.raises(UserError, match=words):
        read(tmp_path, page)


def test_an_item_is_withdrawn_by_its_link_or_its_id_whatever_its_labels_become(tmp_path):
    template = read(tmp_path, 'items = "a.csv"', a_csv="style,name,use\nSilly,A,b\nSilly,C,d\n")
    first, second = items(template)
    for entry in (f"https://example.com/i/{write_token(first, 'any key')}", first.id.upper()):
        later = read(tmp_path, f'withdrawn = ["{entry}"]')
        relabelled = make_item("other", later, {"style": "silly"}, {"b": "b", "title": "A"}, "")
        assert [is_withdrawn(item, later) for item in (first, relabelled, second)] == [
            True,
            True,
            False,
        ]


@pytest.mark.parametrize("groups", [{}, {"name": "York class"}])
@pytest.mark.parametrize(
    ("banned", "styles", "is_taken_back"),
    [
        ("york", STYLES, True),
        ("ass", STYLES, False),
        ("poison", STYLES, False),
        ("poison", {"style": Rule()}, True),
    ],
)
def test_bans_take_back_all_but_what_the_template_itself_offers(
    groups, banned, styles, is_taken_back
):
    made_by = Template(prompt="{style}", reply="{style}:", fields=STYLES)
    item = make_item("m", made_by, {"style": "Poison"}, groups, " York class")
    today = Template(prompt="{style}", reply="{style}:", fields=styles, banned=[banned])
    assert is_withdrawn(item, today) == is_taken_back


def test_a_deployment_keeps_what_was_withdrawn_and_stays_curated():
    strict = Template(page=Page(items="a.csv", live=False, withdrawn=["0" * 12]))
    with pytest.raises(UserError, match=r"page\.live = false, page\.withdrawn"):
        require_kept("m", restrictions_of(Template()), [restrictions_of(strict)])
