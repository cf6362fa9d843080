"""Google's real client against an emulator on loopback."""

import socket

import pytest
from gcp_storage_emulator.server import create_server

from gpt2run.errors import UserError
from gpt2run.models.sources import bucket, gcs
from tests.support.cloud_storage import BUCKET, DATA, Storage
from tests.support.server import free_port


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
