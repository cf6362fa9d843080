"""The two sides of a comparison: our server through HTTP, and a peer in a process of its own."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import closed_loop
from benchmarks.launcher import BUILD, ROOT
from benchmarks.models import building
from benchmarks.peers.work import Work
from gpt2run.models.shape import Floats

US = "gpt2run"
TURN_TIMEOUT_S = 900


@dataclass(frozen=True)
class Setup:
    """One way to run a peer. Each row is run in the way that its trial found fastest."""

    name: str
    options: Mapping[str, object] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)
    batches_only: bool = False


@dataclass(frozen=True)
class Peer:
    name: str
    title: str
    adapter: str  # a module of benchmarks.peers
    environment: str | None  # a file of benchmarks/requirements, or None for our own
    setups: tuple[Setup, ...]
    rows: tuple[str, ...] | None = None  # None is all
    has_logits: bool = True

    def runs(self, row: str) -> bool:
        return self.rows is None or row in self.rows

    def command(self, *arguments: object) -> list[str]:
        python = sys.executable
        if self.environment:
            python = str(ROOT / f".venv-{self.environment}" / "bin" / "python")
        return [python, "-m", "benchmarks.peers.worker", self.adapter, *map(str, arguments)]

    def prepare(self, source: Path) -> Path:
        """Builds its environment and its form of the model, if they are missing."""
        if self.environment:
            make = ["make", "--silent", f".venv-{self.environment}/installed"]
            subprocess.run(make, cwd=ROOT, stdout=sys.stderr, check=True)
        target = BUILD / "peers" / self.adapter / source.name
        if not target.exists():
            print(f"Converting the model for {self.title}", file=sys.stderr)
            with building(target) as folder:
                command = self.command("convert", source, folder)
                done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
                if done.returncode:
                    raise RuntimeError(f"{self.title} failed:\n{done.stderr[-3000:]}")
        return target


def time_ours(port: int, work: Work) -> float:
    """Seconds for every client to have its reply."""
    fields = {
        "length": work.new_tokens,
        "temperature": work.temperature,
        "top_k": work.top_k,
        "top_p": work.top_p if work.top_p < 1 else 0,
    }
    requests = [fields | {"prefix": prompt} for prompt in work.prompts]
    load = closed_loop(port, requests, len(requests), timeout_s=TURN_TIMEOUT_S)
    usages = load.usages()
    _require_counts(US, [usage["completion_tokens"] for usage in usages], work)
    if [usage["prompt_tokens"] for usage in usages] != list(map(len, work.prompt_ids)):
        raise RuntimeError(f"{US} read other prompts than the peers did: {usages}")
    return load.seconds


class PeerProcess:
    """A loaded peer. Between requests it is suspended, so not even a spinning thread runs."""

    def __init__(self, peer: Peer, setup: Setup, folder: Path, threads: int) -> None:
        self.peer, self.setup = peer, setup
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            peer.command("serve", folder, json.dumps({"threads": threads, **setup.options})),
            cwd=ROOT,
            env={**os.environ, **setup.variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            process_group=0,  # the kernel hangs up on a stopped group whose parent has died
        )
        try:
            self.version: str = self._receive()["version"]
        except BaseException:
            self.close()
            raise

    def time(self, work: Work) -> float:
        """Seconds that its own call took, measured inside its process."""
        reply = self._ask(work=asdict(work))
        _require_counts(self.peer.title, reply["counts"], work)
        return reply["seconds"]

    def logits(self, token_ids: list[int]) -> Floats:
        with tempfile.TemporaryDirectory() as scratch:
            file = f"{scratch}/logits.npy"
            self._ask(token_ids=token_ids, file=file)
            return np.load(file)

    def log(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), size, 0).decode(errors="replace")

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        self._log.close()

    def _ask(self, **request: object) -> dict[str, Any]:
        os.killpg(self._process.pid, signal.SIGCONT)
        with suppress(BrokenPipeError):  # `_receive` then says why
            print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._receive()

    def _receive(self) -> dict[str, Any]:
        answered = select.select([self._process.stdout], [], [], TURN_TIMEOUT_S)[0]
        line = self._process.stdout.readline() if answered else ""
        if not line:
            what = "exited" if answered else f"took over {TURN_TIMEOUT_S} s"
            raise RuntimeError(
                f"{self.peer.title} ({self.setup.name}) {what}:\n{self.log()[-3000:]}"
            )
        os.killpg(self._process.pid, signal.SIGSTOP)
        return json.loads(line)


def _require_counts(who: str, counts: list[int], work: Work) -> None:
    if counts != [work.new_tokens] * len(work.prompts):
        raise RuntimeError(f"{who} made {counts} tokens, not {work.new_tokens} for each client")
