"""Models that are fetched while the server runs."""

import shutil

import pytest
from gcp_storage_emulator.server import create_server

from gpt2run.models.bundle.reader import read_manifest
from gpt2run.models.bundle.writer import add_file
from gpt2run.models.memory import resident_bytes
from tests.support.cloud_storage import BUCKET, Storage
from tests.support.server import Server, free_port, wait_until


@pytest.fixture
def storage():
    port = free_port()
    with create_server("127.0.0.1", port, in_memory=True, default_bucket=BUCKET):
        storage = Storage(f"http://127.0.0.1:{port}")
        yield storage
        storage.close()


@pytest.mark.slow
def test_an_evicted_model_whose_download_fails_is_not_tried_again_at_once(storage, tiny_bundles):
    bundle = tiny_bundles["int8"]
    storage.put_folder("far", bundle)
    models = f"near={bundle},far=gs://{BUCKET}/far"
    for_one = 2 * resident_bytes(read_manifest(bundle).shape, "int8") - 1
    on_cloud_run = {"STORAGE_EMULATOR_HOST": storage.url, "K_SERVICE": "a"}  # which keeps no files
    with Server(model=models, weights_cache=for_one, env=on_cloud_run) as server:
        for name in ("far", "near"):
            server.generate(model=name, length=1)
        storage.fault = lambda name: 403
        assert server.get("/?model=far").json()["error"]["code"] == "model_unavailable"
        storage.downloads.clear()
        assert server.get("/?model=far").json()["error"]["code"] == "model_unavailable"
        assert storage.downloads == []


def test_every_worker_lists_the_template_of_a_model_that_another_has_used(tiny_bundles, tmp_path):
    plain, models = tiny_bundles["int8"], []
    for name, text in (("own", b'prompt = "{word}"\n[fields.word]'), ("broken", b"prompt = 1")):
        folder = shutil.copytree(plain, tmp_path / name)
        add_file(folder, read_manifest(folder), "template.toml", text)
        models.append(f"{name}={folder}")
    with Server(model=",".join([f"plain={plain}", *models])) as server:
        assert server.get("/?model=own&length=1").ok
        assert server.get("/?model=broken").status_code == 503
        (first,) = server.workers
        first.terminate()  # its successor knows only what the master does
        wait_until(lambda: first not in server.workers)
        listed = {each["id"]: each for each in server.get("/v1/models").json()["data"]}
    assert [field["name"] for field in listed["own"]["template"]["fields"]] == ["word"]
    assert "template" not in listed["plain"] | listed["broken"]
