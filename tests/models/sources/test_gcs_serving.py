"""What a server keeps of a model that came from Cloud Storage."""

import shutil
import threading

import pytest

from gpt2run.backend.native.build import build_ops
from gpt2run.errors import UserError
from gpt2run.models.bundle.reader import read_manifest
from gpt2run.models.memory import MemoryBudget, resident_bytes
from gpt2run.prepare import prepare
from gpt2run.settings import load_settings
from tests.support.backends import fetched
from tests.support.cloud_storage import ARCHIVE, BUCKET
from tests.support.server import Server, wait_until


@pytest.mark.slow
@pytest.mark.parametrize("form", ["checkpoint", "bundle"])
def test_a_served_download_is_freed_once_it_is_loaded(
    storage, tiny_model, tmp_path, form, monkeypatch
):
    monkeypatch.setenv("K_SERVICE", "gpt2")  # where files take memory
    if form == "bundle":
        prepare(str(tiny_model), tmp_path / "bundle", load_settings())
    for name in ("first", "second"):
        storage.put_folder(f"all/{name}", tmp_path / "bundle" if form == "bundle" else tiny_model)
    cache = tmp_path / "cache"
    shutil.copytree(build_ops(load_settings().cache_dir).parent, cache / "kernels")
    catalogue = fetched(models_dir="gs://models/all", cache_dir=cache)
    assert catalogue.fetch("second").manifest.fingerprint == catalogue.facts["fingerprint"]
    assert (catalogue.open("second").logits([1]) == catalogue.open("first").logits([1])).all()
    assert {file.suffix for file in cache.rglob("*") if file.is_file()} == {".so", ".sha256"}


def test_on_cloud_run_a_download_must_fit_the_memory(storage, monkeypatch):
    monkeypatch.setenv("K_SERVICE", "gpt2")
    with pytest.raises(UserError, match=r"files live in memory, so gs://models/run1\.tar needs"):
        fetched(model=ARCHIVE, memory_limit=MemoryBudget.on_host(0).limit_for(1000))


@pytest.mark.slow
def test_a_slow_download_holds_up_no_other_model_and_is_kept_once_evicted(storage, tiny_bundles):
    bundle, arrived = tiny_bundles["int8"], threading.Event()
    storage.put_folder("far", bundle)
    storage.fault = lambda name: None if arrived.wait(60) else 500
    models = f"a={bundle},b={bundle},far=gs://{BUCKET}/far"
    room = resident_bytes(read_manifest(bundle).shape, "int8") + 1
    with Server(
        model=models, weights_cache=room, env={"STORAGE_EMULATOR_HOST": storage.url}
    ) as server:
        assert server.get("/?model=far&length=2&deadline_ms=300").status_code == 429
        wait_until(lambda: storage.downloads)
        expected = server.generate(model="b", length=2, seed=1)
        arrived.set()
        assert server.generate(model="far", length=2, seed=1) == expected
        storage.downloads.clear()
        for name in ("a", "far"):
            assert server.generate(model=name, length=2, seed=1) == expected
        assert storage.downloads == []
