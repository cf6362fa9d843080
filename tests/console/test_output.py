import sys

import pytest

from gpt2run.console.plots import figure, require_plotting
from gpt2run.console.progress import progress
from gpt2run.errors import UserError


def test_a_plot_that_cannot_be_made_says_why(tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"must end in \.png"):
        require_plotting(tmp_path / "plot.gif")
    with pytest.raises(UserError, match="cannot write"), figure(tmp_path / "no" / "plot.svg"):
        pass
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(UserError, match="pip install matplotlib"):
        require_plotting(tmp_path / "plot.png")


def test_a_bar_on_a_terminal_shows_a_users_text_as_it_is(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress("[red]run", 2) as advance:
        advance(1)
    shown = capsys.readouterr().err
    assert "[red]run" in shown and "100%" in shown
