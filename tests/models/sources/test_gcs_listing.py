"""The models in a gs:// folder."""

from gpt2run.models.sources.gcs_listing import list_entries
from gpt2run.models.sources.resolve import models_in


def test_folders_are_listed_across_pages(storage):
    wanted = [f"m{number}" for number in range(8)]
    for name in [*wanted, ".hidden"]:
        storage.put(f"all/{name}/deep/weights.bin")
    storage.put("all/README.md")
    for url in ("gs://models/all", "gs://models/all/"):
        folders, files = list_entries(url)
        assert list(folders.items()) == [(name, ["deep/weights.bin"]) for name in wanted]
        assert files == ["README.md"]


def test_a_buckets_archives_are_models_and_its_placeholders_are_not(storage, caplog):
    for name in ("cards/model.safetensors", "poems.tar", "Logs/", "Notes/a.txt"):
        storage.put(f"mixed/{name}")
    assert models_in("gs://models/mixed") == {
        "cards": "gs://models/mixed/cards/",
        "poems": "gs://models/mixed/poems.tar",
    }
    assert "skipping gs://models/mixed/Logs/" in caplog.text
