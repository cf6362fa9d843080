import os
import signal

import pytest

from gpt2run.errors import UserError
from gpt2run.host.child import call_in_child


def call(function, *arguments, niceness=0):
    return call_in_child(function, *arguments, log_format="text", niceness=niceness)


def test_the_result_comes_from_another_process_whatever_it_prints():
    assert call("os:getppid") == os.getpid()
    assert call("os:write", 1, b"noise") == 5
    assert call("os:nice", 0, niceness=19) == 19


def test_each_kind_of_failure_keeps_its_cause():
    with pytest.raises(UserError, match="there is no file or folder"):
        call("gpt2run.models.sources.resolve:find_local", "./nowhere")
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        call("operator:truediv", 1, 0)
    with pytest.raises(UserError, match="killed, most likely for want of memory"):
        call("signal:raise_signal", signal.SIGKILL)
    with pytest.raises(UserError, match="ended with code 3"):
        call("os:_exit", 3)
