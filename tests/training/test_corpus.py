import codecs

import pytest

from gpt2run.errors import UserError
from gpt2run.training.corpus import read_corpus


@pytest.mark.parametrize(
    "data",
    ["café\nau lait".encode(e) for e in ("utf-8", "utf-8-sig", "utf-16", "cp1252")]
    + ["café\r\nau lait".encode()],
)
def test_text_in_any_usual_encoding(data, tmp_path):
    (tmp_path / "a.txt").write_bytes(data)
    assert read_corpus(tmp_path / "a.txt") == read_corpus(tmp_path) == "café\nau lait"


@pytest.mark.parametrize(
    ("content", "column"),
    [
        ('text\n"a, b"\n\nc\n', None),
        ("text\r\na, b\r\nc", None),
        ('id,text\n1,"a, b"\n2,c\n,\n', "text"),
        ('ID, TEXT\n1, "a, b"\n2, c\n', "text"),
        ("sep=;\nid;text\n1;a, b\n2;c\n", "text"),
    ],
)
def test_a_csv_row_is_one_marked_text(content, column, tmp_path):
    (tmp_path / "a.csv").write_bytes(codecs.BOM_UTF8 + content.encode())
    expected = "<|startoftext|>a, b<|endoftext|>\n<|startoftext|>c<|endoftext|>\n"
    assert read_corpus(tmp_path / "a.csv", column) == expected


@pytest.mark.parametrize(("name", "content"), [("a.txt", " \n"), ("a.csv", "text\n")])
def test_a_file_without_text_is_named(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=f"{name} holds no text"):
        read_corpus(tmp_path / name)


def test_a_csv_of_several_columns_is_not_guessed_at(tmp_path):
    (tmp_path / "a.csv").write_text("id,text\n1,a\n")
    with pytest.raises(UserError, match=r"\['id', 'text'\].*--column"):
        read_corpus(tmp_path / "a.csv")


def test_a_file_that_is_absent_or_binary_is_named(tmp_path):
    with pytest.raises(UserError, match=r"cannot read .*absent"):
        read_corpus(tmp_path / "absent")
    (tmp_path / "a.txt").write_bytes(b"\x89PNG\0\0")
    with pytest.raises(UserError, match=r"a\.txt: expected text"):
        read_corpus(tmp_path / "a.txt")
