"""Whole runs of an adapter, on tiny models."""

import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import gpt2run
from gpt2run.errors import UserError
from gpt2run.text.corpus_index import CorpusIndex
from gpt2run.text.template_file import read_template
from gpt2run.training.runs.folder import locked
from gpt2run.training.runs.history import PATIENCE, read_history
from tests.support.backends import all_logits, backend_for
from tests.support.checkpoints import read
from tests.support.llamas import write_llama
from tests.support.models import tiny_shape, write_run, write_transformers
from tests.support.reference import run_reference
from tests.support.server import Server
from tests.support.training import DRINKS, train, write_drinks, write_table

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    return write_transformers(tmp_path_factory.mktemp("export"))


@pytest.fixture
def drinks(tmp_path, export):
    table = write_drinks(tmp_path / "drinks.csv")

    def run(out="run", model=export, **flags):
        return train(table, tmp_path / out, model, DRINKS, **{"learning_rate": 0.01} | flags)

    return run


def weights(path):
    return read(path).read("h0/mlp/c_fc/w")


def test_with_no_bound_it_stops_when_the_held_out_loss_does_and_serves_the_best(drinks, tmp_path):
    ending, step, best = drinks()
    saves, run = read_history(tmp_path / "run").saves, tmp_path / "run"
    assert (ending, step) == ("converged", best.step + 10 * PATIENCE)
    assert best.held_out_loss == min(save.held_out_loss for save in saves) < saves[0].held_out_loss
    assert np.array_equal(weights(run), weights(run / f"best-{best.step}"))
    assert not np.array_equal(weights(run), weights(run / f"model-{step}"))
    assert drinks() == (ending, step, best)
    with gpt2run.load(run) as model:
        item = model.generate(style="tea", seed=1)
    assert item.text == "tea: {name}, {price}.".format_map(item.fields)
    assert f",{item.fields['name']}," not in (tmp_path / "drinks.csv").read_text()


@pytest.mark.parametrize(
    ("flags", "ending", "step"),
    [
        ({"steps": 7}, "steps", 7),
        ({"passes": 2}, "passes", 18),
        ({"passes": 1, "accumulate": 3}, "passes", 3),
        ({"minutes": 1e-9}, "minutes", 1),
        ({"held_out": 0}, "passes", 50),
    ],
)
def test_a_bound_ends_it(drinks, flags, ending, step):
    assert drinks(**flags)[:2] == (ending, step)


def test_a_resumed_run_is_the_run_that_never_stopped_and_keeps_its_start(drinks, tmp_path):
    drinks("whole", steps=25)
    drinks("parts", steps=7)
    drinks("parts", steps=25)
    assert np.array_equal(*(weights(tmp_path / out / "model-25") for out in ("whole", "parts")))
    assert read(tmp_path / "parts/model-7").label.startswith("model-7")


def test_a_crash_at_any_change_to_the_folder_loses_nothing(drinks, tmp_path, monkeypatch, caplog):
    """So high a rate spoils every step after the second, which must stay the best."""

    class Crash(BaseException):
        pass

    def crashing(function):
        def change(*arguments, **options):
            if tmp_path / "run" in Path(arguments[0]).parents and next(changes) == moment:
                raise Crash
            return function(*arguments, **options)

        return change

    monkeypatch.setattr("gpt2run.training.runs.history.can_plot", lambda: False)
    drinks("start", steps=2)
    shutil.copytree(tmp_path / "start", tmp_path / "expected")
    spoiling = {"steps": 4, "save_every": 1, "learning_rate": 1.0}
    assert (expected := drinks("expected", **spoiling)).best.step == 2
    for moment in itertools.count():  # noqa: B007  (`crashing` reads it.)
        shutil.rmtree(run := tmp_path / "run", ignore_errors=True)
        shutil.copytree(tmp_path / "start", run)
        changes = itertools.count()
        caplog.clear()
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", crashing(Path.replace))
            patch.setattr(Path, "unlink", crashing(Path.unlink))
            try:
                drinks(**spoiling)
                break
            except Crash:
                promised = max([2, *(n for n in (3, 4) if f"Saved step {n}" in caplog.text)])
        assert np.array_equal(weights(run), weights(tmp_path / "start"))
        assert any((run / f"model-{n}.lora.safetensors").exists() for n in range(promised, 5))
        assert drinks(**spoiling) == expected
        assert np.array_equal(weights(run / "model-4"), weights(tmp_path / "expected/model-4"))
    assert moment >= 10


def test_the_best_step_is_measured_again_on_a_changed_table(drinks, tmp_path):
    before = drinks(steps=20).best
    write_drinks(tmp_path / "drinks.csv", 50)
    after = drinks(steps=22, learning_rate=1.0).best
    assert (after.step, after.label) == (20, "best-20")
    assert after.held_out_loss != before.held_out_loss


def test_a_best_step_that_can_no_longer_be_measured_is_kept(drinks, tmp_path):
    drinks(steps=2)
    assert drinks(steps=3, learning_rate=1.0).best.label == "best-2"
    write_drinks(tmp_path / "drinks.csv", 12)
    assert drinks(steps=4).best is None
    assert (tmp_path / "run/best-2.lora.safetensors").exists()


def test_a_damaged_last_step_is_passed_over(drinks, tmp_path, caplog):
    drinks(steps=2)
    drinks(steps=4)
    os.truncate(tmp_path / "run/model-4.lora.safetensors", 100)
    assert drinks(steps=3).step == 3
    assert "model-4 is damaged" in caplog.text and "from step 2" in caplog.text


def test_a_folder_that_is_in_use_or_is_another_models_is_refused(drinks, export, tmp_path):
    with locked(tmp_path / "run"), pytest.raises(UserError, match="another run is training"):
        drinks(steps=1)
    shutil.copytree(export, tmp_path / "model")
    with pytest.raises(UserError, match="no run to resume"):
        drinks("model", steps=1)
    assert sorted(os.listdir(tmp_path / "model")) == sorted(os.listdir(export))


def test_a_run_stays_the_kind_that_it_is_and_a_new_one_can_start_from_it(drinks, tmp_path):
    drinks(steps=10)
    with pytest.raises(UserError, match="is an adapter"):
        drinks(full=True)
    drinks("next", tmp_path / "run", steps=1, learning_rate=1e-12)
    np.testing.assert_allclose(weights(tmp_path / "next"), weights(tmp_path / "run"), atol=1e-6)


def test_divergence_is_named_and_the_last_save_stays(drinks, tmp_path):
    drinks(steps=2)
    before = weights(tmp_path / "run")
    with pytest.raises(UserError, match=r"diverged at step .* Step 2 is kept"):
        drinks(steps=9, learning_rate=1e30)
    assert np.array_equal(weights(tmp_path / "run"), before)


def test_a_base_that_is_no_export_goes_beside_the_adapter(drinks, tmp_path):
    expected = weights(write_run(tmp_path / "start"))
    drinks(
        model=tmp_path / "start", steps=1, learning_rate=1e-12, settings={"precision": "float32"}
    )
    shutil.rmtree(tmp_path / "start")
    assert drinks(steps=2, learning_rate=1e-12).step == 2
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    np.testing.assert_allclose(weights(moved), expected, atol=1e-6)


def test_a_start_that_saved_nothing_leaves_no_file_to_the_next_model(drinks, export, tmp_path):
    with pytest.raises(UserError, match="diverged"):
        drinks(model=write_run(tmp_path / "other", tiny_shape(n_embd=32)), learning_rate=1e30)
    drinks(steps=1, learning_rate=1e-12)
    np.testing.assert_allclose(weights(tmp_path / "run"), weights(export), atol=1e-6)


def test_peft_opens_a_run_that_holds_its_base(drinks, tmp_path):
    drinks(model=write_run(tmp_path / "start"), steps=10)
    script = """
import json, sys, peft, torch
model = peft.AutoPeftModelForCausalLM.from_pretrained(sys.argv[1])
print(json.dumps(model(torch.tensor([[5, 6, 7]])).logits[0].tolist()))
"""
    theirs = json.loads(run_reference(script, tmp_path / "run").splitlines()[-1])
    with backend_for(tmp_path / "run", precision="float32") as backend:
        np.testing.assert_allclose(all_logits(backend, [5, 6, 7]), theirs, atol=2e-3)


def test_fields_keep_their_letters_from_the_table_to_the_reply(export, tmp_path):
    rows = [("大小"[n % 2], "abcdef"[n] * 3, n + 10) for n in range(6)]
    table = write_table(tmp_path / "a.csv", [("种类", "Größe", "मूल्य"), *rows])
    train(table, tmp_path / "run", export, "{种类}: {Größe}, {मूल्य}.", steps=40, learning_rate=0.01)
    with Server(model=tmp_path / "run") as server:
        item = server.get("/generate?种类=小&seed=1").json()
    assert item["text"] == "小: {Größe}, {मूल्य}.".format_map(item["fields"])


def test_a_chat_model_learns_its_replies_and_ends_its_turn(tmp_path):
    chats = [[("user", f"Hi {n}"), ("assistant", "Ahoy")] for n in range(8)]
    lines = [{"messages": [{"role": r, "content": text} for r, text in chat]} for chat in chats]
    (file := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, lines)))
    train(file, tmp_path / "run", write_llama(tmp_path / "base"), steps=40, learning_rate=0.01)
    asked = {"messages": [{"role": "user", "content": "Hi 9"}], "temperature": 0}
    with Server(model=tmp_path / "run") as server:
        [choice] = server.post("/v1/chat/completions", json=asked).json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Ahoy", "stop")


def test_a_new_run_protects_the_rows_that_its_model_had_learnt(drinks, tmp_path):
    drinks(steps=1)
    other = write_table(tmp_path / "other.csv", [["line"], *([f"Row {n}"] for n in range(50))])
    train(other, tmp_path / "next", tmp_path / "run", steps=1)
    index = CorpusIndex((tmp_path / "next/corpus.bin").read_bytes())
    assert index.has_row("Row 7") and index.has_row("ale: bax, 10.")
    assert read_template(tmp_path / "next/template.toml").max_copied_words == 8


def test_a_base_that_has_changed_is_refused_and_one_that_has_moved_is_not(drinks, export, tmp_path):
    base = shutil.copytree(export, tmp_path / "first/base")
    drinks("first/run", base, steps=1)
    trained = weights(tmp_path / "first/run")
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    assert np.array_equal(weights(moved / "run"), trained)
    with (moved / "base/model.safetensors").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    for use in (lambda: weights(moved / "run"), lambda: drinks("moved/run", steps=2)):
        with pytest.raises(UserError, match=r"not those that .* was trained on"):
            use()
