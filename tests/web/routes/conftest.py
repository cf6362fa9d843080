import socket

import pytest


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
