"""Launches the runner's process, which can be done before the settings have been read.

The runner is the longer half of a start, so `gpt2run serve` launches it before its own imports.
This module must therefore import next to nothing.
"""

import gc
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
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "gpt2run.runner", str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            process_group=0,  # so that Ctrl-C reaches only the master
        )
    return process, ours
