"""`gpt2run generate` with a template, and in bulk."""

import csv
import json
import re
import signal
import subprocess
from collections import Counter

import psutil
import pytest
from click.testing import CliRunner

from gpt2run.cli import main
from gpt2run.settings import flag
from tests.support.server import GPT2RUN, wait_until

pytestmark = pytest.mark.slow


def generate(*arguments):
    return CliRunner().invoke(main, ["generate", *map(str, arguments)])


def test_a_repeated_run_adds_other_items(tiny_model, tmp_path):
    (template := tmp_path / "t.toml").write_text(
        'prompt = "{style} {who}:"\nlength = 12\n'
        '[fields.style]\nallowed = ["a", "b"]\n[fields.who]\n'
    )
    out = tmp_path / "items.csv"
    flags = ["--model", tiny_model, "--template", template, "--seed=1", "--field", "who==Ann"]
    for _ in range(2):
        done = generate(*flags, "--temperature=3", "--count=21", "--out", out)
        assert done.exit_code == 0, done.output
    with out.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len({row["text"] for row in rows}) == 42
    assert Counter((r["style"], r["who"]) for r in rows) == {("a", "'=Ann"): 21, ("b", "'=Ann"): 21}
    assert "there are style, who" in generate(*flags, "--field", "what=x").output


def test_a_model_that_repeats_itself_is_given_up_on(tiny_model):
    done = generate("a", "--model", tiny_model, "--top-k=1", "--length=4", "--count=2", "--unique")
    assert (done.exit_code, done.stdout.count("=" * 20)) == (1, 1)
    assert "gave up after 1 of 2 items" in done.stderr


def test_an_interrupted_run_leaves_whole_items_and_no_process(tiny_model, tmp_path):
    out = tmp_path / "items.jsonl"
    command = [*GPT2RUN, "generate", "--model", tiny_model, "--count=9999999", "--out", out]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
        try:
            wait_until(lambda: out.exists() and out.stat().st_size)
            children = psutil.Process(run.pid).children()
        finally:
            run.send_signal(signal.SIGTERM)
        said = run.stderr.read()
    rows = list(map(json.loads, out.read_bytes().splitlines()))
    assert rows and "Added" in said and "Traceback" not in said
    assert not any(child.is_running() for child in children)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--out a.csv", "needs --count"),
        ("--count 2 --out a.xlsx", ".csv, .jsonl or .txt"),
        ("--count 2 --out absent/a.csv", "no folder absent"),
        ("--count 2 --nsamples 2", "not both"),
        ("a --prompt b", "not both"),
        ("--field style", "NAME=VALUE"),
        ("--field a=1 --field a=2", "twice"),
        ("--response-format {", "not JSON"),
    ],
)
def test_wrong_flags_are_refused_before_loading(flags, cause):
    done = generate("--model", "/absent", *flags.split())
    assert (done.exit_code, cause in done.stderr) == (1, True), done.output


def test_a_pattern_gives_the_columns(tiny_model, tmp_path):
    (template := tmp_path / "t.toml").write_text(
        "length = 12\npattern = '(?P<name>[a-f]{2}) (?P<sum>=[0-9]{1,4});'\n"
    )
    out = tmp_path / "items.jsonl"
    flags = ["--model", tiny_model, "--template", template]
    for _ in range(2):
        done = generate(*flags, "--count=8", "--unique=name", "--seed=1", "--out", out)
        assert done.exit_code == 0, done.output
    rows = list(map(json.loads, out.read_bytes().splitlines()))
    assert len({row["name"] for row in rows}) == len(rows) == 16
    assert all(re.fullmatch(r"=\d{1,4}", row["sum"]) for row in rows)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "a", "memory": "m", "context_shift": True, "length": 200, "min_p": 0.1},
        {"regex": "[a-d ]{30}", "bad_words": ["a", "b"], "stop": ["dd", "cc"], "length": 40},
        {"no_repeat_ngram_size": 2, "finish_sentence": True, "top_k": 1, "length": 20},
        {"response_format": {"type": "json_object"}, "length": 20},
    ],
)
def test_flags_mean_what_the_routes_fields_do(tiny_model, tiny_server, fields):
    flags = []
    for name, value in fields.items():
        for each in value if isinstance(value, list) else [value]:
            text = each if isinstance(each, str) else json.dumps(each)
            flags.append(flag(name) if each is True else f"{flag(name)}={text}")
    done = generate("--model", tiny_model, "--seed=3", *flags)
    assert done.stdout_bytes.decode() == tiny_server.generate(seed=3, **fields)["text"] + "\n"
