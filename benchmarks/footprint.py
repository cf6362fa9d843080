"""Measures a server's memory, and holds it to a limit in a real cgroup. Linux only."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import psutil

from benchmarks.launcher import Server


def _megabytes(server: Server, file: str, pattern: str) -> float:
    total = 0
    for process in server.processes():
        with contextlib.suppress(OSError, psutil.Error):
            text = Path(f"/proc/{process.pid}/{file}").read_text()
            total += sum(map(int, re.findall(pattern, text, re.MULTILINE | re.DOTALL)))
    return total * 1024 / 1e6


def pss_mb(server: Server) -> float:
    """All its processes together, with shared pages counted once. Run no other server beside it."""
    return _megabytes(server, "smaps_rollup", r"^Pss: +(\d+)")


def anonymous_mb(server: Server) -> float:
    """Anonymous and shared memory, which unlike a mapped file the kernel cannot take back."""
    return _megabytes(server, "smaps_rollup", r"^Pss_(?:Anon|Shmem): +(\d+)")


@contextlib.contextmanager
def sampling(measure: Callable[[], float], every_s: float = 0.05) -> Iterator[list[float]]:
    readings: list[float] = []
    done = threading.Event()

    def sample() -> None:
        while not done.is_set():
            readings.append(measure())
            time.sleep(every_s)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()


def evict(folders: Iterable[Path]) -> None:
    """Takes their files out of the page cache, but for the pages that some process has mapped."""
    os.sync()
    for file in (file for folder in folders for file in folder.rglob("*") if file.is_file()):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def limited(limit_bytes: int, **settings: object) -> Iterator[tuple[Server, str]]:
    """A server under that limit, and what enforces it: a new cgroup if one can be made."""
    own = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    first_version = "memory" in own
    parent = f"memory{own['memory']}" if first_version else own.get("", "").lstrip("/")
    group = Path("/sys/fs/cgroup", parent, f"gpt2run-benchmark-{os.getpid()}")
    try:
        try:
            group.mkdir()
            name = "memory.limit_in_bytes" if first_version else "memory.max"
            (group / name).write_text(str(limit_bytes))
            under = ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs"]
            server, how = Server(under=under, **settings), "a cgroup"
        except OSError:
            server, how = Server(memory_limit=limit_bytes, **settings), "--memory-limit alone"
        with server:
            yield server, how
    finally:
        with contextlib.suppress(OSError):
            group.rmdir()
