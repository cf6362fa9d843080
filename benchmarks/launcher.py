"""Starts `gpt2run serve` on a loopback port, with the defaults that it ships with."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, Self

import psutil
from prometheus_client.parser import text_string_to_metric_families

from gpt2run.settings import PREFIX, flag

ROOT = Path(__file__).parents[1]
BUILD = ROOT / "build" / "benchmarks"
GPT2RUN = [sys.executable, "-m", "gpt2run"]


def wait_until(condition: Callable[[], object], timeout_s: float = 400) -> None:
    give_up_at = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > give_up_at:
            raise TimeoutError("the condition never came true")
        time.sleep(0.01)


class Service:
    """A program that listens on `port`. It starts when made, and is ready inside a `with` block."""

    def __init__(
        self, command: Callable[[int], Sequence[object]], variables: dict[str, str] | None = None
    ) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port: int = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        inherited = {n: value for n, value in os.environ.items() if not n.startswith(PREFIX)}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, command(self.port))),
            env=inherited | (variables or {}),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    def __enter__(self) -> Self:
        try:
            wait_until(self._is_ready)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        processes = self.processes()
        self.process.terminate()
        for stubborn in psutil.wait_procs(processes, 15)[1]:
            stubborn.kill()
        self.process.wait()
        self._log.close()

    def _is_ready(self) -> bool:
        if self.process.poll() is not None:
            self._log.seek(0)
            raise RuntimeError(f"the server exited:\n{self._log.read().decode()[-3000:]}")
        try:
            return self.request("/health")[0] == 200
        except ConnectionError:
            return False

    def processes(self) -> list[psutil.Process]:
        if self.process.poll() is not None:
            return []
        first = psutil.Process(self.process.pid)
        return [first, *first.children(recursive=True)]

    def request(self, path: str, fields: object = None) -> tuple[int, bytes]:
        body = fields if fields is None or isinstance(fields, bytes) else json.dumps(fields)
        with contextlib.closing(HTTPConnection("127.0.0.1", self.port, timeout=600)) as connection:
            connection.request("GET" if body is None else "POST", path, body)
            reply = connection.getresponse()
            return reply.status, reply.read()

    def json(self, path: str, fields: object = None) -> Any:
        status, body = self.request(path, fields)
        if status != 200:
            raise RuntimeError(f"{path} answered {status}: {body[:300]!r}")
        return json.loads(body)

    def send(self, data: bytes) -> socket.socket:
        """An open connection that has sent these bytes."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=120)
        connection.sendall(data)
        return connection


class Server(Service):
    """`with Server(model=...) as server`. Each setting that is not None becomes a flag.

    `revision` runs that commit instead, and `under` is a command to run it under.
    """

    def __init__(
        self, revision: str = "", under: Sequence[object] = (), **settings: object
    ) -> None:
        flags = [_flag(name, value) for name, value in settings.items() if value is not None]
        program, variables = command_at(revision)
        super().__init__(
            lambda port: [*under, *program, "serve", f"--port={port}", *flags], variables
        )

    def occupancy(self) -> tuple[int, int]:
        status = self.json("/ready")
        return status["running"], status["waiting"]

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.request("/metrics")[1].decode())
        samples = (sample for family in families for sample in family.samples)
        named = (sample for sample in samples if sample.name == f"gpt2run_{name}")
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())


def _flag(name: str, value: object) -> str:
    if isinstance(value, bool):
        return flag(name if value else f"no_{name}")
    return f"{flag(name)}={value}"


def command_at(revision: str) -> tuple[list[str], dict[str, str]]:
    """That commit's command and variables, or the checkout's. A commit gets what it pinned."""
    if not revision:
        return GPT2RUN, {}
    commit = subprocess.check_output(["git", "rev-parse", revision], cwd=ROOT, text=True).strip()
    folder = BUILD / "revisions" / commit
    if not folder.exists():
        source = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        folder.mkdir(parents=True)
        subprocess.run(["tar", "-x"], input=source, cwd=folder, check=True)
    setup = ["make", "setup", f"PYTHON={sys.executable}"]
    subprocess.run(setup, cwd=folder, stdout=sys.stderr, check=True)
    return [str(folder / ".venv/bin/gpt2run")], {f"{PREFIX}CACHE_DIR": str(folder / "cache")}
