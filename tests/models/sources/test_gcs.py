"""gs:// sources, with Google's real client against an emulator on loopback."""

import random
import shutil
import socket
import threading

import pytest
from gcp_storage_emulator.server import create_server

from gpt2run.backend.native.build import build_ops
from gpt2run.errors import UserError
from gpt2run.models.bundle.reader import Bundle, read_manifest
from gpt2run.models.bundle.writer import add_file
from gpt2run.models.formats.checkpoint import open_checkpoint
from gpt2run.models.memory import MemoryBudget, resident_bytes
from gpt2run.models.sources import bucket, gcs
from gpt2run.models.sources.resolve import models_in
from gpt2run.prepare import prepare
from gpt2run.settings import load_settings
from tests.support.backends import fetched
from tests.support.cloud_storage import BUCKET, Storage
from tests.support.server import Server, free_port, wait_until

DATA = random.Random(0).randbytes(250_000)
ARCHIVE = "gs://models/run1.tar"


@pytest.fixture(scope="module")
def emulator():
    port = free_port()
    with create_server("127.0.0.1", port, in_memory=True, default_bucket=BUCKET) as server:
        yield server, f"http://127.0.0.1:{port}"


@pytest.fixture
def storage(emulator, monkeypatch):
    server, url = emulator
    server.wipe(keep_buckets=True)
    storage = Storage(url)
    connect = socket.socket.connect

    def connect_to_loopback(self, address):
        assert address[0] == "127.0.0.1"
        connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", connect_to_loopback)
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", storage.url)
    monkeypatch.setattr(bucket, "PIECE_BYTES", 100_000)
    storage.put("run1.tar", DATA)
    yield storage
    storage.close()


@pytest.fixture
def download(tmp_path):
    return lambda url, check_room=lambda size: None: gcs.download(url, tmp_path / "got", check_room)


@pytest.fixture
def failure(download, tmp_path, monkeypatch):
    """The message of a download that must fail and leave nothing behind."""

    def fail(url, **options):
        monkeypatch.setattr(bucket, "RETRY_S", 0.3)
        with pytest.raises(UserError) as error:
            download(url, **options)
        assert list(tmp_path.iterdir()) == []
        return str(error.value)

    return fail


def names(folder):
    return {file.name for file in folder.iterdir()}


@pytest.mark.parametrize("path", ["a/run", "a/run/", "a", "", "a/run/model.safetensors"])
def test_a_model_arrives_as_it_was_uploaded(storage, download, tiny_model, tmp_path, path):
    storage.put_folder("a/run", tiny_model)
    folder = download(f"gs://models/{path}")
    assert folder == tmp_path / "got" / "run"
    assert {f.name: f.read_bytes() for f in folder.iterdir()} == {
        f.name: f.read_bytes() for f in tiny_model.iterdir()
    }
    assert open_checkpoint(folder, tmp_path / "scratch").shape.n_ctx == 128


def test_a_prefix_is_a_folder_and_not_the_start_of_a_name(storage, download):
    storage.put("run/model.safetensors", b"one")
    storage.put("run2/model.safetensors", b"two")
    assert (download("gs://models/run") / "model.safetensors").read_bytes() == b"one"


@pytest.mark.parametrize("url", [ARCHIVE, "gs://models"])
def test_an_archive_comes_in_parallel_pieces_of_one_generation(storage, download, url):
    all_open = threading.Barrier(3)
    storage.fault = lambda name: (all_open.wait(30), None)[1]
    assert download(url).read_bytes() == DATA
    assert len(storage.downloads) == 3
    for _, _, query in storage.downloads:
        assert query["generation"] == query["ifGenerationMatch"] == storage.generation("run1.tar")


def step(number):
    return [f"model-{number}.index", f"model-{number}.data-00000-of-00001"]


@pytest.mark.parametrize(
    ("needed", "unneeded"),
    [
        (["gpt2run-bundle.json", "weights.bin", "vocabulary.json"], ["notes.json"]),
        (
            [*step(100), "hparams.json", "encoder.json", "vocab.bpe"],
            [*step(20), "model-100.meta", "model-200.index", "events.out.tfevents.1", "counter"],
        ),
        (
            ["model.safetensors", "config.json", "merges.txt"],
            ["pytorch_model.bin", "optimizer.pt", "checkpoint-5/model.safetensors", "._a.json"],
        ),
        (["pytorch_model.bin.index.json", "pytorch_model-00001-of-00001.bin"], ["train.txt"]),
    ],
)
def test_only_what_loading_reads_is_counted_and_fetched(storage, download, needed, unneeded):
    for name in needed + unneeded:
        storage.put(f"run/{name}")
    sizes = []
    assert names(download("gs://models/run", sizes.append)) == set(needed)
    assert sizes == [len(needed)]


@pytest.mark.parametrize(
    ("path", "number", "returned"),
    [("run", 2, "run"), ("run/model-1", 1, "model-1.index"), ("run/model-3.index", 3, None)],
)
def test_the_step_is_the_one_named_or_pointed_at(storage, download, path, number, returned):
    for name in step(1) + step(2) + step(3):
        storage.put(f"run/{name}")
    storage.put("run/checkpoint", b'model_checkpoint_path: "/content/run/model-2"\n')
    found = download(f"gs://models/{path}")
    assert found.name == (returned or "model-3.index")
    assert names(found if found.is_dir() else found.parent) == {"checkpoint", *step(number)}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_pointer_that_windows_saved_is_read(storage, download, encoding):
    for name in step(1) + step(2):
        storage.put(f"run/{name}")
    storage.put("run/checkpoint", 'model_checkpoint_path: "model-1"\r\n'.encode(encoding))
    assert names(download("gs://models/run")) == {"checkpoint", *step(1)}


def test_a_step_that_may_be_cut_off_brings_the_last_whole_one(storage, download):
    for name in step(1) + step(2) + step(3):
        storage.put(f"run/{name}", b"cut" if "3.data" in name else b"whole")
    assert names(download("gs://models/run")) == {*step(2), *step(3)}


@pytest.mark.parametrize(
    ("kind", "words"), [("RefreshError", "default login"), ("TransportError", "cut off")]
)
def test_a_failed_login_is_not_taken_for_a_missing_role(storage, failure, monkeypatch, kind, words):
    from google.auth import credentials, exceptions

    def fail(*_):
        raise getattr(exceptions, kind)("no")

    monkeypatch.setattr(credentials.AnonymousCredentials, "before_request", fail)
    assert words in failure(ARCHIVE)


def test_nothing_is_fetched_without_room(storage, failure):
    def refuse(size):
        raise UserError(f"no room for {size}")

    assert failure(ARCHIVE, check_room=refuse) == f"no room for {len(DATA)}"
    assert storage.downloads == []


@pytest.mark.parametrize("fault", ["cut", 429, 503])
def test_a_passing_fault_is_retried(storage, download, fault):
    faults = iter([fault] * 3)
    storage.fault = lambda name: next(faults, None)
    assert download(ARCHIVE).read_bytes() == DATA
    assert len(storage.downloads) == 6


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("cut", "the transfer of gs://models/run1.tar was cut off"),
        ("short", "the transfer of gs://models/run1.tar was cut off"),
        ("flip", "gs://models/run1.tar arrived damaged: expected CRC32C"),
        (503, "Cloud Storage answered 503 for gs://models/run1.tar"),
        (403, "access to gs://models/run1.tar was refused"),
        (412, "was replaced or deleted during the download"),
    ],
)
def test_each_lasting_fault_has_its_message(storage, failure, fault, message):
    storage.fault = lambda name: fault
    assert message in failure(ARCHIVE)


def test_two_generations_are_never_mixed(storage, failure):
    message = failure(ARCHIVE, check_room=lambda size: storage.put("run1.tar", DATA[::-1]))
    assert "was replaced or deleted during the download" in message


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("gs://models/absent", "there is no object or folder gs://models/absent"),
        ("gs://absent/run", "there is no bucket gs://absent"),
        ("gs://models/two", "holds 2 models; name one of them:\n  a\n  b"),
        ("gs://models/notes", "an archive or a bundle, found a.txt"),
        ("gs://models/notes/a.txt", "is not an archive or a model's weights"),
        ("gs://models/squeezed.tar", "Content-Encoding gzip"),
        ("gs://", "expected gs://BUCKET/PATH"),
        ("gs://../run", "expected gs://BUCKET/PATH"),
        ("gs://models/a\nb", "expected gs://BUCKET/PATH"),
    ],
)
def test_a_wrong_address_is_explained(storage, failure, url, message):
    for name in ("two/a/model.safetensors", "two/b/model.safetensors", "notes/a.txt"):
        storage.put(name)
    storage.put("squeezed.tar", contentEncoding="gzip")
    assert message in failure(url)


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_names_the_role(storage, failure, status):
    storage.refuse_with = status
    assert "roles/storage.objectViewer" in failure("gs://models/run")


def test_without_credentials_a_public_bucket_works(storage, download, monkeypatch):
    from google.auth.exceptions import DefaultCredentialsError
    from google.cloud.storage import Client

    create = Client.__init__

    def find_none(self, **options):
        if "credentials" not in options:
            raise DefaultCredentialsError
        create(self, **options)

    monkeypatch.setattr(Client, "__init__", find_none)
    assert download(ARCHIVE).read_bytes() == DATA
    storage.refuse_with = 401
    with pytest.raises(UserError, match="gcloud auth application-default login"):
        gcs.list_folders("gs://models")


def test_names_stay_inside_the_folder(storage, download, tmp_path, monkeypatch):
    # The emulator keeps objects in a file system, which would resolve these names itself.
    storage.put("run/model.safetensors")
    listing, read = bucket.Bucket.listing, bucket.Bucket.read

    def renamed(self, *arguments):
        [real], _ = listing(self, "run/")
        odd = ["../model.safetensors", "../../a.json", "../../../b.json"]
        monkeypatch.setattr(bucket.Bucket, "read", lambda self, _, *span: read(self, real, *span))
        return [bucket.Object(**vars(real) | {"name": f"run/{name}"}) for name in odd], set()

    monkeypatch.setattr(bucket.Bucket, "listing", renamed)
    download("gs://models/run/../")
    written = [path.relative_to(tmp_path) for path in tmp_path.rglob("*") if path.is_file()]
    assert list(map(str, written)) == ["got/models/model.safetensors"]


def test_a_folder_that_cannot_be_written_is_explained(storage, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"cannot write gs://models/run1\.tar into"):
        gcs.download(ARCHIVE, tmp_path / "file" / "got", lambda size: None)


def test_folders_are_listed_across_pages(storage):
    wanted = [f"m{number}" for number in range(8)]
    for name in [*wanted, ".hidden"]:
        storage.put(f"all/{name}/deep/weights.bin")
    storage.put("all/README.md")
    assert gcs.list_folders("gs://models/all") == gcs.list_folders("gs://models/all/") == wanted


def test_a_buckets_archives_are_models_and_its_placeholders_are_not(storage, caplog):
    for name in ("cards/model.safetensors", "poems.tar", "Logs/", "Notes/a.txt"):
        storage.put(f"mixed/{name}")
    assert models_in("gs://models/mixed") == {
        "cards": "gs://models/mixed/cards/",
        "poems": "gs://models/mixed/poems.tar",
    }
    assert "skipping gs://models/mixed/Logs/" in caplog.text


def test_a_huge_listing_is_refused(storage, failure, monkeypatch):
    monkeypatch.setattr(bucket, "MOST_OBJECTS", 4)
    for number in range(8):
        storage.put(f"logs/{number}")
    assert "holds over 4 objects" in failure("gs://models/logs")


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


def test_a_bundles_further_files_come_with_it(storage, download, tiny_model, tmp_path):
    folder = tmp_path / "bundle"
    manifest = prepare(str(tiny_model), folder, load_settings(precision="float32"))
    add_file(folder, manifest, "notes.txt", b"mine")
    storage.put_folder("bundle", folder)
    assert Bundle(download("gs://models/bundle")).listed("notes.txt") == b"mine"


@pytest.mark.parametrize(
    "needed",
    [
        ["adapter_config.json", "adapter_model.safetensors"],
        ["adapter_config.json", "adapter_model.bin", "model.safetensors"],
        ["ckpt.pt"],
    ],
)
def test_adapters_and_nanogpts_file_come(storage, download, needed):
    for name in (*needed, "optimizer.pt"):
        storage.put(f"run/{name}", b"x")
    assert names(download("gs://models/run")) == set(needed)


def test_aitextgens_tokenizer_comes_from_the_folder_above(storage, download):
    storage.put("work/trained_model/pytorch_model.bin", b"x")
    storage.put("work/aitextgen.tokenizer.json", b"x")
    assert "aitextgen.tokenizer.json" in names(download("gs://models/work").parent)


def test_a_template_comes_with_its_files(storage, download, failure, tiny_model):
    storage.put_folder("run", tiny_model)
    storage.put("run/template.toml", b'banned = "rude.txt"')
    assert "names 'rude.txt', which is not beside it" in failure("gs://models/run")
    storage.put("run/rude.txt", b"darn")
    storage.put("run/corpus.bin", (7).to_bytes(8, "little"))
    folder = download("gs://models/run")
    files = open_checkpoint(folder, folder).files
    assert (files["banned.txt"], len(files)) == (b"darn", 3)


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
