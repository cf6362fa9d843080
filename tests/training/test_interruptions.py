import errno
import os
import pty
import signal
import subprocess

import pytest

from gpt2run.errors import UserError
from tests.support.checkpoints import read
from tests.support.server import GPT2RUN

pytestmark = pytest.mark.slow


def test_a_closed_terminal_saves_the_run(tiny_model, tmp_path):
    (tmp_path / "text.txt").write_text("jumpy-fox." * 140)
    arguments = [
        "finetune",
        tmp_path / "text.txt",
        "--model",
        tiny_model,
        "--out",
        tmp_path / "run",
    ]
    ours, theirs = pty.openpty()
    command = [*GPT2RUN, *arguments, "--steps=100000", "--save-every=100000"]
    with subprocess.Popen(
        command,
        stdout=theirs,
        stderr=theirs,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as training:
        try:
            os.close(theirs)
            shown = b""
            while b"Step 3:" not in shown:
                shown += os.read(ours, 4096)
            os.close(ours)
            training.send_signal(signal.SIGHUP)
            training.wait(120)
        finally:
            training.kill()
    assert b"Read 1 text, 1400 tokens" in shown
    assert int(read(tmp_path / "run").label.removeprefix("model-")) >= 2


def test_a_hang_up_stays_ignored_under_nohup(monkeypatch):
    from gpt2run.training.interruptions import save_on_signals

    handled = {}
    monkeypatch.setattr(signal, "getsignal", lambda number: signal.SIG_IGN)
    monkeypatch.setattr(signal, "signal", handled.__setitem__)
    save_on_signals()
    monkeypatch.undo()
    assert handled.keys() == {signal.SIGINT, signal.SIGTERM}


def test_a_full_disk_is_told_from_a_full_memory(tmp_path):
    from gpt2run.host.tensorflow_import import tf
    from gpt2run.training.interruptions import writing_to

    no_space = os.strerror(errno.ENOSPC)
    for error, message in (
        (tf.errors.ResourceExhaustedError(None, None, f"run/model; {no_space}"), "disk is full"),
        (OSError(errno.ENOSPC, no_space), "disk is full"),
        (tf.errors.ResourceExhaustedError(None, None, "OOM"), "out of memory: lower --window"),
    ):
        with pytest.raises(UserError, match=message), writing_to(tmp_path):
            raise error
