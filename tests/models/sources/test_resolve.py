import shutil

import pytest

from gpt2run.errors import UserError
from gpt2run.models.sources import local, resolve
from gpt2run.models.sources.search import only_model
from tests.support.checkpoints import read


@pytest.mark.parametrize(
    ("paths", "found"),
    [
        (["model.safetensors", "step-1/model.safetensors"], ""),
        (["a/b/model-1.index", "a/b/c/model-1.index", "old.tar"], "a/b"),
        (["notes.txt", "a/run.TAR.GZ"], "a/run.TAR.GZ"),
    ],
)
def test_the_topmost_weights_win_over_earlier_steps_and_archives(paths, found):
    assert only_model("here", paths) == found


def test_a_folder_whose_name_begins_with_anothers_is_a_second_model():
    with pytest.raises(UserError, match="holds 2 models"):
        only_model("here", ["run/model.safetensors", "run2/model.safetensors"])


def test_a_folder_of_models_that_is_absent_or_empty_is_named(tmp_path):
    with pytest.raises(UserError, match="cannot list the models in"):
        resolve.models_in(str(tmp_path / "absent"))
    with pytest.raises(UserError, match="found none"):
        resolve.models_in(str(tmp_path))


def test_a_search_is_bounded_and_an_unreadable_path_is_named(tmp_path, monkeypatch):
    for name in "abc":
        (tmp_path / name).mkdir()
    monkeypatch.setattr(local, "MOST_FOLDERS", 2)
    with pytest.raises(UserError, match="has over 2 folders"):
        local.find(tmp_path)
    with pytest.raises(UserError, match=r"cannot read .*too long"):
        local.find(tmp_path / ("x" * 300))


def test_an_archive_in_an_archive_is_refused(tiny_model, tmp_path):
    shutil.make_archive(tmp_path / "outer" / "inner", "tar", tiny_model)
    with pytest.raises(UserError, match=r"holds another archive, inner\.tar"):
        read(shutil.make_archive(tmp_path / "outer", "zip", tmp_path / "outer"))


def test_archives_are_served_and_strays_are_skipped_by_name(tmp_path, caplog):
    files = ["cards/model.safetensors", "cards.zip", "art.tar", "Logs/a.log", "notes.txt"]
    for name in [*files, "Broken/config.json"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "Empty").mkdir()
    assert list(resolve.models_in(str(tmp_path)).items()) == [
        ("cards", str(tmp_path / "cards")),
        ("art", str(tmp_path / "art.tar")),
        ("Broken", str(tmp_path / "Broken")),
    ]
    for name in ("cards.zip", "Logs", "Empty", "notes.txt"):
        assert f"skipping {tmp_path / name}:" in caplog.text
