import errno
import os
import pty
import random
import re
import signal
import subprocess
import time

import pytest

from gpt2run.errors import UserError
from gpt2run.training.interruptions import stop_requests
from gpt2run.training.runs.files import drafting
from gpt2run.training.runs.folder import saved_steps
from gpt2run.training.runs.history import read_history
from tests.support.checkpoints import read
from tests.support.server import GPT2RUN, Server, gpt2run, wait_until
from tests.support.training import DRINKS, write_drinks

pytestmark = pytest.mark.alone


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
            while b"Step 1:" not in shown:
                shown += os.read(ours, 4096)
            os.close(ours)
            training.send_signal(signal.SIGHUP)
            training.wait(120)
        finally:
            training.kill()
    assert b"Read 1 text, with 1400 tokens" in shown
    assert saved_steps(tmp_path / "run") and read(tmp_path / "run").label.startswith("adapter")


def test_a_hang_up_stays_ignored_under_nohup():
    usual = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with stop_requests() as is_stopped:
        signal.raise_signal(signal.SIGHUP)
        assert not is_stopped()
        signal.raise_signal(signal.SIGINT)
        assert is_stopped()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGHUP, usual)


def test_a_first_save_that_was_killed_before_its_index_is_no_run_and_no_obstacle(tmp_path):
    (tmp_path / "model-5.data-00000-of-00001").touch()
    assert saved_steps(tmp_path) == [5]  # This is somebody's checkpoint, which has lost a file.
    for name in ("training.json", "hparams.json", "optimizer-5.safetensors"):
        (tmp_path / name).touch()
    assert saved_steps(tmp_path) == []


def test_a_full_disk_is_named_and_leaves_no_part_of_a_file(tmp_path):
    from gpt2run.host.tensorflow_import import tf

    no_space = os.strerror(errno.ENOSPC)
    for error in (
        tf.errors.ResourceExhaustedError(None, None, f"run/model; {no_space}"),
        OSError(errno.ENOSPC, no_space),
    ):
        with pytest.raises(UserError, match="disk is full"), drafting(tmp_path) as drafts:
            (drafts / "half").touch()
            raise error
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", [[], ["--full"]], ids=["adapter", "full"])
def test_a_run_that_is_killed_at_any_moment_keeps_what_it_promised(kind, tiny_model, tmp_path):
    """It saves at every step, so most moments are within a save. The first is before any."""
    run, chance, promised = tmp_path / "run", random.Random(0), {}
    arguments = ["finetune", write_drinks(tmp_path / "a.csv"), "--format", DRINKS, *kind]
    arguments += ["--model", tiny_model, "--out", run, "--save-every=1", "--learning-rate=0.03"]
    for line, most_s in (("Step 1:", 0), ("Saved step", 0.5), ("Saved step", 1.5)):
        with Server([*GPT2RUN, *arguments, "--steps=100000"], wait=False) as training:
            wait_until(lambda: line in training.log or training.process.poll() is not None, 300)  # noqa: B023
            time.sleep(chance.uniform(0, most_s))
            training.process.kill()
            assert training.process.wait() == -signal.SIGKILL, training.log
            said = re.findall(r"Saved step (\d+):.* held-out loss ([\d.]+)", training.log)
        promised |= {int(step): float(loss) for step, loss in said}
        if promised:
            assert saved_steps(run)[0] >= max(promised) and read(run)
    assert gpt2run(*arguments, f"--steps={max(promised) + 3}").returncode == 0
    history = read_history(run)
    measured = {save.step: save.held_out_loss for save in history.saves}
    assert {step: round(measured[step], 2) for step in promised} == promised
    assert history.best.step == min(measured, key=measured.get)
    served, best = (read(each).read("h0/mlp/c_fc/w") for each in (run, run / history.best.label))
    assert (served == best).all()
