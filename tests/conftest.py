"""Fixtures for every test. Nothing here may reach a metadata address or the user's cache."""

import contextlib
import logging
import os
import signal
import socket
from pathlib import Path

# Before anything imports a Google client. Tests of Cloud Storage name their own emulator.
os.environ["NO_GCE_CHECK"] = "true"
os.environ["STORAGE_EMULATOR_HOST"] = "http://127.0.0.1:9"
os.environ["GCE_METADATA_HOST"] = os.environ["GCE_METADATA_IP"] = "127.0.0.1:9"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # or its client fetches a registry before any request
TEST_DATA = os.environ.get("GPT2RUN_TEST_DATA")
for name in list(os.environ):
    if name in ("GOOGLE_APPLICATION_CREDENTIALS", "PORT") or (
        name.startswith("GPT2RUN_") and not name.startswith("GPT2RUN_TEST_")
    ):
        del os.environ[name]
# Kept between runs, since it holds the compiled kernels.
CACHE = Path(__file__).parents[1] / "build" / "test-cache"
os.environ["GPT2RUN_CACHE_DIR"] = str(CACHE)
os.environ["XDG_DATA_HOME"] = str(CACHE / "data")
# A script's background job ignores Ctrl-C, and so would the programs that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

import hypothesis  # noqa: E402
import pytest  # noqa: E402

from tests.support.models import tiny_shape, write_transformers  # noqa: E402
from tests.support.server import Server  # noqa: E402

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_itemcollected(item):
    if "real_model" in item.fixturenames:
        item.add_marker("downloads")
    if item.get_closest_marker("alone"):
        item.add_marker("slow")


@pytest.fixture(autouse=True)
def _logs_reach_caplog(caplog):
    logging.getLogger("gpt2run").propagate = True
    caplog.set_level(logging.INFO, "gpt2run")


@pytest.fixture(scope="session")
def test_data():
    if not TEST_DATA:
        pytest.skip("GPT2RUN_TEST_DATA does not name the folder of public test data")
    return Path(TEST_DATA)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A transformers export with a context of 128 and a token for each byte."""
    return write_transformers(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def tiny_bundles(tiny_model, tmp_path_factory):
    """By precision."""
    from gpt2run.prepare import prepare
    from gpt2run.settings import load_settings

    folders = {name: tmp_path_factory.mktemp("bundles") / name for name in ("int8", "float32")}
    for precision, folder in folders.items():
        prepare(str(tiny_model), folder, load_settings(precision=precision))
    return folders


@pytest.fixture(scope="session")
def slow_model(tmp_path_factory):
    """Its long context lets a test act while a generation is still running."""
    return write_transformers(tmp_path_factory.mktemp("models") / "slow", tiny_shape(n_ctx=65536))


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    with Server(model=tiny_model) as server:
        yield server


@pytest.fixture(scope="session")
def real_model():
    from gpt2run.models.sources import hub

    return hub.download_model(hub.STOCK_MODEL)


@pytest.fixture(scope="session")
def real_bundle(real_model):
    from gpt2run.models.cache import Conversion
    from tests.support.backends import fetched

    fetched(model=str(real_model))
    return Conversion(CACHE / "bundles", real_model).path("int8")


@pytest.fixture(scope="session")
def real_server(real_model):
    with Server(model=real_model) as server:
        yield server


@pytest.fixture
def loopback_only(monkeypatch):
    """Keeps other makers' clients from looking anything up, and fails a test in which one tries."""
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("no_proxy", "*")
    elsewhere, look_up = [], socket.getaddrinfo

    def guarded(host, *arguments, **options):
        if host != "127.0.0.1":
            elsewhere.append(host)
            raise OSError(f"{host} is not loopback")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert elsewhere == []


@pytest.fixture
def google(tmp_path, monkeypatch):
    """A new Google Cloud project's stand-in. Retries are as many as ever, but do not wait."""
    from gpt2run.cloud.deploy import caller, gcloud
    from tests.support.google_cloud import Google

    monkeypatch.setattr(gcloud, "RETRY_WAITS_S", (0,) * len(gcloud.RETRY_WAITS_S))
    monkeypatch.setattr(caller, "SETTLE_S", 5)
    with contextlib.closing(Google(tmp_path)) as google:
        yield google
