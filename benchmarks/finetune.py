"""`gpt2run finetune` on a table of films, beside an earlier commit and beside PEFT in PyTorch."""

import csv
import itertools
import json
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.harness import Spread, markdown_table, ratio
from benchmarks.launcher import ROOT, command_at
from benchmarks.models import stock_model
from gpt2run.backend.scores import log_softmax
from gpt2run.host import machine
from gpt2run.models.formats.checkpoint import open_checkpoint
from gpt2run.models.sources.hub import download_model
from gpt2run.text.tokenizer import Tokenizer
from gpt2run.training.corpus import read_corpus
from gpt2run.training.examples import SPELT_OUT, held_out_rows, own_markers
from gpt2run.training.finetune import ADAPTER_RATE, ROWS_A_STEP, Training
from gpt2run.training.lessons import lessons_of
from gpt2run.training.runs.adapter_run import RANK, SCALE, AdapterRun
from gpt2run.training.runs.folder import RunFolder
from gpt2run.training.runs.history import History
from tests.support.backends import all_logits, backend_for

FORMAT = "{genre}: {title}. {description}"
BASELINE_FLAGS = ("--steps=100", "--window=128")
MEASURED_ROWS, STEPS, LARGE_ROWS = 60, 40, 100_000
MODELS = {"GPT-2": "124M", "SmolLM2": "HuggingFaceTB/SmolLM2-135M"}
REFERENCE = ROOT / ".venv-reference/bin/python"


class Ran(NamedTuple):
    lines: list[tuple[float, str]]  # Each has the seconds since the launch.
    seconds: float
    peak_mb: float

    def at(self, pattern: str) -> list[float]:
        return [seconds for seconds, line in self.lines if re.search(pattern, line)]

    @property
    def training_s(self) -> float:
        """From the first step's start to the last one's end."""
        return self.at(r"Step \d+:")[-1] - self.at("A pass over|Training for")[0]


def run(command: Sequence[object], variables: dict[str, str] | None = None) -> Ran:
    started_at, words = time.monotonic(), list(map(str, command))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(words, env=os.environ | (variables or {}), **pipes) as process:
        lines = [(time.monotonic() - started_at, line) for line in process.stdout]
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError("".join(line for _, line in lines[-20:]))
    return Ran(lines, time.monotonic() - started_at, usage.ru_maxrss * 1024 / 1e6)


class Table:
    def __init__(self, path: Path, scratch: Path) -> None:
        self.path, self.corpus = path, read_corpus(path, format=FORMAT)
        self.held_out = held_out_rows(self.corpus.rows, Training.held_out)[:MEASURED_ROWS]
        self._folders = (scratch / f"run-{number}" for number in itertools.count())

    def finetune(
        self, model: Path, *flags: str, revision: str = "", path: Path | None = None
    ) -> tuple[Path, Ran]:
        program, variables = command_at(revision)
        options = ["--format", FORMAT, "--model", model, "--out", out := next(self._folders)]
        return out, run([*program, "finetune", path or self.path, *options, *flags], variables)

    def served_loss(self, model: Path, precision: str, start: str, end: str = "") -> float:
        """Nats for each held-out row's own text. `end` may share a token with the text's end."""
        tokenizer, losses = Tokenizer(open_checkpoint(model, next(self._folders)).vocabulary), []
        with backend_for(model, precision=precision) as backend:
            for row in self.held_out:
                ids = tokenizer.encode(start + row + end)
                ends = itertools.accumulate(len(tokenizer.token_bytes(each)) for each in ids)
                last = len((start + row).encode())
                ids = ids[: next(at for at, each in enumerate(ends, 1) if each >= last)]
                scores = log_softmax(all_logits(backend, ids[:-1]))[range(len(ids) - 1), ids[1:]]
                losses.append(-float(scores[len(tokenizer.encode(start)) - 1 :].sum()))
        return statistics.fmean(losses)

    def job_for_peft(self, model: Path) -> tuple[dict[str, object], str]:
        """The very batches that `finetune` trains on, and the start of a row."""
        checkpoint = open_checkpoint(model, out := next(self._folders))
        tokenizer = Tokenizer(checkpoint.vocabulary)
        folder = RunFolder(
            out, AdapterRun(checkpoint, {}, []), History(FORMAT, Training.held_out), 0
        )
        examples = lessons_of(self.corpus, folder, tokenizer, None).examples.training
        rows = [examples[at].ids.tolist() for at in range(STEPS * ROWS_A_STEP)]
        start = own_markers(checkpoint, tokenizer).start
        return {
            "model": str(model),
            "threads": machine.default_threads(),
            "rank": RANK,
            "alpha": RANK * SCALE,
            "learning_rate": ADAPTER_RATE,
            "batches": [rows[at : at + ROWS_A_STEP] for at in range(0, len(rows), ROWS_A_STEP)],
            "held_out": [tokenizer.encode(start + row) for row in self.held_out],
        }, start


def beside_baseline(table: Table, revision: str) -> Iterator[list[str]]:
    def line(name: str, ran: Ran, loss: float, earlier: Ran) -> list[str]:
        times = ran.training_s, ran.training_s / earlier.training_s, ran.seconds
        return [name, f"{loss:.1f}", *(f"{each:.3g}" for each in times), f"{ran.peak_mb:.0f}"]

    out, earlier = table.finetune(stock_model(), *BASELINE_FLAGS, revision=revision)
    target = table.served_loss(out, "float32", f"{SPELT_OUT.end}\n{SPELT_OUT.start}", SPELT_OUT.end)
    yield line(f"{revision}, 100 steps", earlier, target, earlier)
    for steps in (10, 20, 30, 40, 60, 100):
        out, ours = table.finetune(stock_model(), f"--steps={steps}")
        loss = table.served_loss(out, "int8", SPELT_OUT.end)
        yield line(f"gpt2run, {steps} steps", ours, loss, earlier)
        if loss <= target:
            return


def beside_peft(
    table: Table, name: str, model: Path, rounds: int, scratch: Path
) -> list[list[str]]:
    job, start = table.job_for_peft(model)
    tokens = [sum(len(row) - 1 for row in batch) for batch in job["batches"]]
    rates: dict[str, list[float]] = {"gpt2run": [], "PEFT": []}
    peaks, losses = {}, {}
    for number in range(rounds):
        out, ours = table.finetune(model, f"--steps={STEPS}")
        logged = [(at, re.search(r"Step (\d+):", line)) for at, line in ours.lines]
        (first_s, first), *_, (last_s, last) = [(at, int(m[1])) for at, m in logged if m]
        rates["gpt2run"].append(sum(tokens[first:last]) / (last_s - first_s))
        asked = job | {"held_out": []} if number else job
        (file := scratch / "job.json").write_text(json.dumps(asked))
        theirs = run([REFERENCE, "-P", Path(__file__).with_name("peers") / "peft_lora.py", file])
        found = json.loads(next(line for _, line in theirs.lines if line.startswith("{")))
        rates["PEFT"].append(sum(tokens[1:]) / (found["ended_at"][-1] - found["ended_at"][0]))
        if not number:
            peaks = {"gpt2run": ours.peak_mb, "PEFT": theirs.peak_mb}
            losses = {"gpt2run": table.served_loss(out, "int8", start)}
            losses["PEFT"] = statistics.fmean(found["losses"])
    lead = {"gpt2run": f"{ratio(rates['gpt2run'], rates['PEFT']):.2f}", "PEFT": ""}
    return [
        [name, who, f"{Spread.of(each):.0f}", lead[who], f"{peaks[who]:.0f}", f"{losses[who]:.1f}"]
        for who, each in rates.items()
    ]


def enlarged(path: Path, larger: Path) -> Path:
    """With each copy's titles numbered and its descriptions' words turned round, so all differ."""
    with path.open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    with larger.open("w", encoding="utf-8", newline="") as file:
        (writer := csv.writer(file)).writerow(header)
        for number, (genre, title, text) in zip(range(LARGE_ROWS), itertools.cycle(rows)):
            *words, last = text.split(" ")
            copy = number // len(rows)
            turned = " ".join([*words[copy:][::-1], *words[:copy], last])
            writer.writerow([genre, f"{title} {copy}", turned])
    return larger


@click.command(help=__doc__)
@click.argument("films", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--baseline", default="", metavar="COMMIT", help="Also train at that commit.")
@click.option("--rounds", default=3, show_default=True, help="Of each model, beside PEFT.")
def main(films: Path, baseline: str, rounds: int) -> None:
    print(
        f"On {machine.cpu_name()}. A loss is in nats for each of {MEASURED_ROWS} held-out rows.\n"
    )
    with tempfile.TemporaryDirectory() as folder:
        table = Table(films, scratch := Path(folder))
        if baseline:
            header = ["Run", "Loss", "Training, s", "Share (at most 0.1)", "Command, s", "Peak, MB"]
            print(markdown_table(header, list(beside_baseline(table, baseline))), "\n", flush=True)
        header = ["Model", "Trainer", "Tokens/s", "Lead (at least 1.5)", "Peak, MB", "Loss"]
        for name, model in MODELS.items() if rounds else ():
            lines = beside_peft(table, name, download_model(model), rounds, scratch)
            print(markdown_table(header, lines), "\n", flush=True)
        large = enlarged(films, scratch / "large.csv")
        _, ran = table.finetune(stock_model(), f"--steps={STEPS}", path=large)
        print(f"With {LARGE_ROWS:,} rows, GPT-2 peaks at {ran.peak_mb:.0f} MB.")


if __name__ == "__main__":
    main()
