"""What ends a run early: signals, which must save it, and a full disk, which must be named."""

import errno
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gpt2run.errors import UserError
from gpt2run.host.tensorflow_import import tf

_NO_ROOM = [os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


def save_on_signals() -> None:
    """gpt-2-simple saves on KeyboardInterrupt."""
    terminals = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]

    def hang_up(*_: object) -> None:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the shell sends a second one
        for descriptor in terminals:  # writing to one that has gone would fail
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, hang_up)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """TensorFlow reports a full disk and a full memory with the same exception."""
    try:
        yield
    except (OSError, tf.errors.OpError) as error:
        if cause := next((cause for cause in _NO_ROOM if cause in str(error)), None):
            raise UserError(
                f"the disk is full: cannot write to {folder} ({cause}). Free some space, and the "
                "same command resumes from the last save."
            ) from None
        if isinstance(error, OSError):
            raise UserError(f"cannot write {error.filename or folder}: {error.strerror}") from None
        if isinstance(error, tf.errors.ResourceExhaustedError):
            raise UserError("out of memory: lower --window or --batch-size") from None
        raise
