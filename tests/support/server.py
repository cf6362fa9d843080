"""The real server in processes of its own, on a loopback port."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import requests

ROOT = Path(__file__).parents[2]
GPT2RUN = [sys.executable, "-m", "gpt2run"]
GUNICORN = [sys.executable, "-m", "gunicorn"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout_s=60.0):
    """The condition's first true value. The timeout only keeps a failure from hanging."""
    give_up = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.01)
    return value


def variables(**settings):
    return {f"GPT2RUN_{name.upper()}": str(value) for name, value in settings.items()}


def gpt2run(*arguments, cwd=None, input=None, env=None):
    return subprocess.run(
        [*GPT2RUN, *map(str, arguments)],
        cwd=cwd,
        input=input,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=500,
    )


class Server:
    """`with Server(model=..., max_batch=2) as server`. Settings go in as variables."""

    def __init__(self, command=(*GPT2RUN, "serve"), cwd=ROOT, env=None, wait=True, **settings):
        self.port = settings.pop("port", None) or free_port()
        settings.setdefault("deadline_ms", 0)  # the slow model's endless requests outlast any
        self.url = f"http://127.0.0.1:{self.port}"
        self._log = tempfile.NamedTemporaryFile("ab")  # noqa: SIM115
        self._wait = wait
        self._started = set()
        self.process = subprocess.Popen(
            list(map(str, command)),
            cwd=cwd,
            env=os.environ | {"PORT": str(self.port)} | variables(**settings) | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    def __enter__(self):
        try:
            if self._wait:
                wait_until(self._is_ready, 400)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(15)
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        self._log.close()

    def _is_ready(self):
        assert self.process.poll() is None, self.log
        with contextlib.suppress(requests.ConnectionError):
            return self.get("/ready").ok

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def processes(self):
        """Every process of this server that has been seen and still lives."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                master = psutil.Process(self.process.pid)
                self._started |= {master, *master.children(recursive=True)}
        return [process for process in self._started if _lives(process)]

    @property
    def runner(self):
        return next(p for p in self.processes() if "gpt2run.runner" in p.cmdline())

    @property
    def workers(self):
        return [p for p in self.processes() if p.pid not in (self.process.pid, self.runner.pid)]

    def get(self, path, **options):
        return requests.get(self.url + path, timeout=120, **options)

    def post(self, path, **options):
        return requests.post(self.url + path, timeout=300, **options)

    def generate(self, **fields):
        reply = self.post("/generate", json=fields)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def settings(self):
        """Those that it works out from its variables."""
        code = (
            "import gpt2run.settings as s; print(s.load_settings().for_serving().model_dump_json())"
        )
        env = psutil.Process(self.process.pid).environ()
        return json.loads(subprocess.check_output([sys.executable, "-c", code], env=env))

    def occupancy(self):
        status = self.get("/ready").json()
        return status["running"], status["waiting"]

    def send(self, data):
        """An open connection that has sent these bytes."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=120)
        connection.sendall(data)
        return connection

    def begin(self, query):
        return self.send(f"GET /generate?{query} HTTP/1.1\r\nHost: x\r\n\r\n".encode())


def _lives(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def has_python_tensorflow(process):
    return any("_pywrap_tensorflow" in mapping.path for mapping in process.memory_maps())
