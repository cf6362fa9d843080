"""Transfers from Cloud Storage: whole and checked, or refused with the cause."""

import threading

import pytest

from gpt2run.errors import UserError
from gpt2run.models.sources import bucket
from gpt2run.models.sources.gcs_listing import list_entries
from tests.support.cloud_storage import ARCHIVE, DATA


@pytest.mark.parametrize("url", [ARCHIVE, "gs://models"])
def test_an_archive_comes_in_parallel_pieces_of_one_generation(storage, download, url):
    all_open = threading.Barrier(3)
    storage.fault = lambda name: (all_open.wait(30), None)[1]
    assert download(url).read_bytes() == DATA
    assert len(storage.downloads) == 3
    for _, _, query in storage.downloads:
        assert query["generation"] == query["ifGenerationMatch"] == storage.generation("run1.tar")


@pytest.mark.parametrize(
    ("kind", "words"), [("RefreshError", "default login"), ("TransportError", "cut off")]
)
def test_a_failed_login_is_not_taken_for_a_missing_role(storage, failure, monkeypatch, kind, words):
    from google.auth import credentials, exceptions

    def fail(*_):
        raise getattr(exceptions, kind)("no")

    monkeypatch.setattr(credentials.AnonymousCredentials, "before_request", fail)
    assert words in failure(ARCHIVE)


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
        list_entries("gs://models")


def test_a_huge_listing_is_refused(storage, failure, monkeypatch):
    monkeypatch.setattr(bucket, "MOST_OBJECTS", 4)
    for number in range(8):
        storage.put(f"logs/{number}")
    assert "holds over 4 objects" in failure("gs://models/logs")
