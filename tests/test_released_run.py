"""Tiny runs as releases stored them. That of 0.1 was tuned on "jumpy-fox."."""

import tarfile
from pathlib import Path

import pytest

from gpt2run.text.corpus_index import CorpusIndex
from gpt2run.text.template_file import read_template
from gpt2run.training.runs.history import read_history
from tests.support.server import Server, gpt2run

RELEASED = Path(__file__).with_name("fixtures") / "v0.1"
FINGERPRINT = "6aebbaa0a2c7fbd1e805f688838b8d5b91c0e22427d6a67f079e239a24a5168e"

pytestmark = pytest.mark.slow


def unpack_run(folder, path=RELEASED / "run.tar.xz"):
    with tarfile.open(path) as archive:
        archive.extractall(folder, filter="data")
    return folder / "run"


def test_its_run_opens_with_every_weight_as_it_was(tmp_path):
    with Server(model=unpack_run(tmp_path), precision="float32") as server:
        ready = server.get("/ready").json()
    assert (ready["source"], ready["fingerprint"]) == ("run (model-150)", FINGERPRINT)


def test_its_run_resumes_and_keeps_what_it_had_learnt(tmp_path):
    run = unpack_run(tmp_path)
    (text := tmp_path / "text.txt").write_text("jumpy-fox." * 140)
    resumed = gpt2run("finetune", text, "--out", run, "--steps", 152)
    assert "from step 150" in resumed.stderr and "holds step 152." in resumed.stdout, resumed.stderr
    served = gpt2run("generate", "jumpy", "--model", run, "--top-k=1", "--length=15")
    assert "(model-152)" in served.stderr and served.stdout == "jumpy-fox." * 2 + "\n"


# Release 0.2 wrote the first, and gave its fingerprint.
TABLE_RUNS = {
    "v1-table": "e3c4579373d20cd46ee72f913f7c32eebb8274226908c3fca805ced634e3e6be",
    "v2-adapter": "7085fa908c27e2da468add359096a6acf3c1ea915a664f395eda28619d8fcd1b",
    "v2-full": "9fddf2f1bc2076d1cab3b0a63b89bfc8fc3e8420d586cba47f918bd68cc88886",
}


@pytest.mark.parametrize("name", TABLE_RUNS)
def test_a_tables_run_serves_and_resumes_with_its_best_step_and_its_rules(name, tmp_path):
    run = unpack_run(tmp_path, RELEASED.with_name("runs") / f"{name}.tar.xz")
    before, template = read_history(run), (run / "template.toml").read_text()
    column = read_template(run / "template.toml").groups[0]
    if "novel" not in template:
        (run / "template.toml").write_text(template := f'novel = ["{column}"]\n{template}')
    with (table := tmp_path / "drinks.csv").open("a") as file:
        file.write("tea,Zed,50\n")
    last = before.saves[-1].step
    arguments = [table, "--format={style}: {Getränk}, {price}.", "--learning-rate=1", "--out", run]
    resumed = gpt2run("finetune", *arguments, f"--steps={last + 1}")
    assert f"from step {last}" in resumed.stderr and resumed.returncode == 0, resumed.stderr
    assert ("starts afresh" in resumed.stderr) == name.startswith("v1")
    assert read_history(run).best.step == before.best.step
    assert list(run.glob(f"model-{last}.*")) and (run / "template.toml").read_text() == template
    index = CorpusIndex((run / "corpus.bin").read_bytes())
    assert index.has_value(column, "Zed") and index.has_value(column, "bax")
    with Server(model=run, precision="float32") as server:
        assert server.get("/ready").json()["fingerprint"] == TABLE_RUNS[name]
        assert server.generate(style="tea", seed=1)["text"].startswith("tea: ")
