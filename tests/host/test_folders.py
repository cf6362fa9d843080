import pytest

from gpt2run.errors import UserError
from gpt2run.host.folders import private_folder


def test_the_first_parent_that_can_be_written_is_used_or_the_fix_is_named(tmp_path):
    assert private_folder("/dev/null/a", str(tmp_path)).parent == tmp_path
    with pytest.raises(UserError, match="mount one at /tmp"):
        private_folder("/dev/null/a")
