"""Launches the runner's process, which can be done before the settings have been read.

The runner is the longer half of a start, so `gpt2run serve` launches it before its own imports.
This module must therefore import next to nothing.
"""

import fcntl
import gc
import os
import socket
import subprocess
import sys

Runner = tuple["subprocess.Popen[bytes]", socket.socket]

_waiting: list[Runner] = []


def launch_early() -> None:
    """If it is never taken, it ends when this process does."""
    gc.disable()  # a start frees next to nothing; the master turns it on again when it is ready
    _waiting.append(_launch())


def take_runner() -> Runner:
    """A process that waits for its settings, and the socket to it."""
    return _waiting.pop() if _waiting else _launch()


def _launch() -> Runner:
    stdout, stderr = _ours_or_none(1), _ours_or_none(2)
    ours, theirs = map(_above_standard_streams, socket.socketpair())
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "gpt2run.runner", str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            pass_fds=[theirs.fileno()],
            process_group=0,  # so that Ctrl-C reaches only the master
        )
    return process, ours


def _ours_or_none(stream: int) -> int | None:
    """A daemon may have closed its standard streams, and the runner needs some."""
    try:
        return None if os.get_inheritable(stream) else subprocess.DEVNULL
    except OSError:
        return subprocess.DEVNULL


def _above_standard_streams(end: socket.socket) -> socket.socket:
    """With the number of a closed stream, it would be sent whatever is printed."""
    with end:
        return socket.socket(fileno=fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 3))
