"""Files of items, as runs, crashes and spreadsheets leave them."""

import csv
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2run.bulk.item_file import ItemFile
from gpt2run.errors import UserError
from gpt2run.text.items.formats import format_of

NEW = {"kind": "new", "text": "naïve 新"}
CELLS = st.text("a'\"=-1,;\t\r\n é新\u2028", max_size=8)


def add(path, *rows):
    """What the file held before."""
    with closing(ItemFile(path, format_of(path, ["kind", "text"]))) as file:
        for row in rows:
            file.add(row)
        return file.rows


@given(st.sampled_from(["csv", "jsonl"]), st.lists(st.tuples(CELLS, CELLS).filter(any)))
def test_items_come_back_as_they_were_written(tmp_path_factory, suffix, pairs):
    path = tmp_path_factory.mktemp("items") / f"a.{suffix}"
    rows = [{"kind": kind, "text": text} for kind, text in pairs]
    add(path, *rows)
    assert add(path) == rows


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "txt"])
def test_a_file_cut_at_any_byte_keeps_only_whole_items(tmp_path, suffix):
    path, rows = tmp_path / f"a.{suffix}", [{"kind": "é", "text": t} for t in ("a,\nb", "新 c")]
    add(path, rows[0])
    first = path.stat().st_size
    add(path, rows[1])
    data = path.read_bytes()
    for size in range(first if suffix == "txt" else 0, len(data)):
        path.write_bytes(data[:size])
        add(path, NEW)
        *old, new = (row["text"] for row in add(path))
        assert (old, new) == (["a,\nb", "新 c"][: len(old)], NEW["text"]), size
        assert old or size < first
    assert "新".encode() in path.with_name(f"a.{suffix}.torn").read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_file_that_a_spreadsheet_saved_is_added_to(tmp_path, encoding, delimiter):
    saved = "Text|my notes|kind\r\n'=1+1|good|sum\r\n||\r\nA small place||café"
    (path := tmp_path / "a.csv").write_bytes(saved.replace("|", delimiter).encode(encoding))
    assert [row["text"] for row in add(path, NEW)] == ["=1+1", "A small place"]
    with path.open(encoding="utf-8-sig", newline="") as file:
        table = list(csv.reader(file, delimiter=delimiter))
    assert table[1] == ["'=1+1", "good", "sum"]
    assert table[3:] == [["A small place", "", "café"], [NEW["text"], "", "new"]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "kind,text\r\nbar,café\r\n"),
        ("a.csv", "kind,text\r\nbar,café"),  # in cp1252, its last byte could begin a character
        ("a.jsonl", '\n{"kind": "bar", "text": "café"}\n'),
        ("a.txt", f"A\ncafé\n{'=' * 20}\n"),
    ],
)
@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 2), ("mac_roman", 2), ("utf-16", 1)])
def test_a_file_in_another_encoding_is_refused_and_untouched(tmp_path, name, text, encoding, line):
    (path := tmp_path / name).write_bytes(text.encode(encoding))
    with pytest.raises(UserError, match=f"not UTF-8 on line {line}; save it as UTF-8"):
        add(path, NEW)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [text.encode(encoding)]


def test_a_formula_stays_text_and_a_number_a_number(tmp_path):
    cells = ["=A1", "+1", "-a", "@b", " =c", "\td", "-1.5", "a=b"]
    add(path := tmp_path / "a.csv", *({"kind": "", "text": cell} for cell in cells))
    with path.open(encoding="utf-8-sig") as file:
        written = [row["text"] for row in csv.DictReader(file)]
    assert written == [f"'{cell}" for cell in cells[:6]] + cells[6:]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.csv", b"name,age\nAnn,3", "should name the columns kind, text"),
        ("a.csv", b"PK\3\4\0\0\xff\xfe", "expected text"),
        ("a.jsonl", b'{"kind": "", "text": ""}\nnotes\n', "line 2"),
        ("a.txt", b"my notes", "holds text"),
    ],
)
def test_another_kind_of_file_is_left_as_it_is(tmp_path, name, data, cause):
    (path := tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match=cause):
        add(path, NEW)
    assert path.read_bytes() == data


def test_two_runs_cannot_share_a_file(tmp_path):
    path = tmp_path / "a.txt"
    with closing(ItemFile(path, format_of(path))), pytest.raises(UserError, match="another run"):
        add(path)


@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize("odd", ['bar,"A quote', '"bar,A quote'])
@pytest.mark.parametrize("later", [0, 500])
def test_a_quote_that_a_person_left_open_is_refused_and_the_file_untouched(
    tmp_path, end, odd, later
):
    data = end.join(["kind,text", "inn,Fine", odd, *["inn,More"] * later, ""]).encode()
    (path := tmp_path / "a.csv").write_bytes(data)
    with pytest.raises(UserError, match="line 3 has a quote that is not closed"):
        add(path, NEW)
    assert path.read_bytes() == data and list(tmp_path.iterdir()) == [path]
