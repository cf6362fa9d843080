import itertools

from gpt2run.text.template import Template
from gpt2run.text.tokenizer import Tokenizer
from gpt2run.training.history import History, read_history
from gpt2run.training.monitor import Course, Monitor
from tests.support.checkpoints import read


class ScriptedProbe:
    def __init__(self, tokenizer, losses):
        self._tokenizer, self._losses = tokenizer, iter(losses)

    def loss(self, ids, window):
        return next(self._losses)

    def samples(self, prompt_ids, length, count):
        return [self._tokenizer.encode(t) for t in ("1<|endoftext|>x", "x<|endoftext|>", "11")]


def test_the_best_step_outlives_later_saves_and_memorising_is_named(tiny_model, tmp_path, caplog):
    tokenizer = Tokenizer(read(tiny_model).vocabulary)
    course = Course(0, 4, 1, 0.5, 8, [1, 2], tokenizer, 128, Template(prompt="a", pattern=r"\d+"))
    monitor = Monitor(tmp_path, History(None, 0.1), course, itertools.count(0, 40).__next__)
    probe = ScriptedProbe(tokenizer, [3.0, 2.0, 2.01, 2.5])
    for step in range(1, 5):
        assert "memorise" not in caplog.text
        monitor.after_step(step, 1.0, 1.0, probe)
        for file in tmp_path.glob("model-*"):  # as gpt-2-simple does
            file.unlink()
        (tmp_path / f"model-{step}.index").write_text(str(step))
    monitor.finish()
    kept = {file.name: file.read_text() for file in tmp_path.glob("*.index")}
    assert kept == {"best-2.index": "2", "model-4.index": "4"}
    history = read_history(tmp_path)
    assert (history.best.label, history.saves[-1].passes) == ("best-2", 2)
    for words in ("begun to memorise", "1 of 3 samples fit", "pass 1.0, 0:01:20 left"):
        assert words in caplog.text
    assert (tmp_path / "training.png").read_bytes().startswith(b"\x89PNG")
