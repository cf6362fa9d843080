import signal
import subprocess
import sys

import pytest

from gpt2run.errors import UserError
from gpt2run.host.folders import private_folder, scratch_folder
from tests.support.server import GPT2RUN, wait_until


def test_the_first_parent_that_can_be_written_is_used_or_the_fix_is_named(tmp_path):
    assert private_folder("/dev/null/a", str(tmp_path)).parent == tmp_path
    with pytest.raises(UserError, match="mount one at /tmp"):
        private_folder("/dev/null/a")


def test_what_a_killed_process_left_is_removed_and_what_is_in_use_is_not(tmp_path):
    script = "with scratch_folder(Path(sys.argv[1])): os.kill(os.getpid(), 9)"
    imports = "import os, sys; from pathlib import Path; from gpt2run.host.folders import *"
    subprocess.run([sys.executable, "-c", f"{imports}\n{script}", tmp_path])
    [left] = (tmp_path / "scratch").iterdir()
    with scratch_folder(tmp_path) as first, scratch_folder(tmp_path):
        assert (left.exists(), first.exists()) == (False, True)
    assert list((tmp_path / "scratch").iterdir()) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_prepare_leaves_nothing(tmp_path, tiny_model, number):
    with subprocess.Popen([*GPT2RUN, "prepare", tiny_model, "--out", tmp_path / "out"]) as process:
        wait_until(lambda: list(tmp_path.glob(".*/lock")))
        process.send_signal(number)
    assert [file.name for file in tmp_path.iterdir()] in ([], ["out"])
