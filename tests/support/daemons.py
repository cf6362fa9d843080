"""A real Redis and a real nginx, each on a loopback port."""

import contextlib
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.server import free_port, wait_until


@contextlib.contextmanager
def _running(command, port):
    def listens():
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    if not (program := shutil.which(command[0]) or shutil.which(command[0], path="/usr/sbin")):
        pytest.skip(f"{command[0]} is not installed")
    with subprocess.Popen([program, *command[1:]], stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(listens)
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def redis(password="a-password"):
    """Its URL and its process."""
    port = free_port()
    options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--requirepass", password]
    with _running(["redis-server", *options], port) as process:
        yield f"redis://:{password}@127.0.0.1:{port}", process


@contextlib.contextmanager
def nginx(*upstream_ports):
    """Its URL. But for its paths and the client's address, it has its default settings."""
    port, upstreams = free_port(), "".join(f"server 127.0.0.1:{p};" for p in upstream_ports)
    with tempfile.TemporaryDirectory() as folder:
        paths = "".join(
            f"{name}_temp_path {folder};"
            for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        (config := Path(folder, "nginx.conf")).write_text(
            f"daemon off; master_process off; pid {folder}/pid; events {{}}"
            f"http {{ access_log off; {paths} upstream instances {{ {upstreams} }}"
            f"server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass http://instances;"
            "proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for; } } }"
        )
        with _running(["nginx", "-e", f"{folder}/errors", "-c", str(config)], port):
            yield f"http://127.0.0.1:{port}"
