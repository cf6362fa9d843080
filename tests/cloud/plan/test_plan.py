"""`gpt2run plan`, as a user meets it."""

import datetime
import json
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from gpt2run.cli import plan
from gpt2run.cloud.market.market import load_market
from gpt2run.cloud.plan import offers
from gpt2run.cloud.plan.sizes import SIZES, find_model
from gpt2run.errors import UserError
from tests.cloud.commands import EXPORTS, ROOT, output, refusal, report

QUESTION = "plan --model 345M --rps 2 --tokens 100 --p95 10"
L4 = "plan --model 345M --rps 2 --only cloud-run-l4"
GKE = "plan --model 345M --rps 2 --only gke"
HPARAMS = {"n_vocab": 50257, "n_ctx": 1024, "n_embd": 1024, "n_head": 16, "n_layer": 24}


@pytest.fixture
def checkpoint(tmp_path):
    """gpt-2-simple's layout. The weights are empty, because `plan` must not read them."""
    folder = tmp_path / "checkpoint" / "run1"
    folder.mkdir(parents=True)
    (folder / "hparams.json").write_text(json.dumps(HPARAMS), encoding="utf-16")
    for name in ("model-9.index", "model-9.data-00000-of-00001"):
        (folder / name).touch()
    return folder


@pytest.mark.slow
def test_every_kind_is_ranked_and_every_other_option_has_a_reason():
    found = report(QUESTION)
    options = found["options"]
    assert sorted(each["kind"] for each in options) == sorted(offers.KINDS) == sorted(plan.KINDS)
    budgets = [each["cost_per_month"]["high"] for each in options]
    assert budgets == sorted(budgets)
    for each in options:
        cost = each["cost_per_month"]
        overlapping = [
            other["rank"]
            for other in options
            if other is not each
            and max(cost["low"], other["cost_per_month"]["low"])
            <= min(cost["high"], other["cost_per_month"]["high"])
        ]
        assert each["ties_with"] == overlapping
        assert each["p95_s"]["low"] < each["p95_s"]["high"] <= 10
        assert {value["basis"] for value in each.values() if isinstance(value, dict)} == {
            "estimated"
        }
    assert any(each["ties_with"] for each in options)
    reasons = {(each["kind"], each["hardware"]): each["reason"] for each in found["ruled_out"]}
    assert "2024-05-01" in reasons[None, "K80"]
    assert reasons["gke-mig", "L4"] == "the card has no MIG"
    assert sum(kind == "cloud-run-cpu" for kind, _ in reasons) == 4
    assert max(map(len, output(QUESTION, "--details").splitlines()[:-1])) <= 80


@pytest.mark.slow
def test_a_gpu_is_first_from_the_load_at_which_it_is_said_to_pay():
    rps = report(QUESTION)["gpu_pays_from"]["rps"]
    assert report(QUESTION, f"--rps={rps}")["options"][0]["card"]
    assert not report(QUESTION, f"--rps={rps / 1.26}")["options"][0]["card"]


def test_costs_are_the_price_list_with_fees_and_idle_time():
    [run] = report(L4)["options"]
    assert run["cost_per_month"]["high"] == pytest.approx(1.04652 * 730)
    assert run["cost_per_million_tokens"]["high"] == pytest.approx(1.04652 / (200 * 3600e-6))
    [pool] = report("plan --rps 2 --only gke --spot --busy-hours 6")["options"]
    hours = 6.25 + pool["cold_start_s"]["high"] / 3600
    assert pool["cost_per_month"]["high"] == pytest.approx((0.3973 * hours / 24 + 0.368) * 730)


def test_a_quiet_service_is_billed_by_request():
    [quiet] = report("plan --rps 0.001 --only cloud-run-cpu")["options"]
    assert quiet["billing"] == "request"
    assert 0 < quiet["cost_per_month"]["low"] < quiet["cost_per_month"]["high"] < 1


def test_an_impossible_target_gives_one_that_can_be_met():
    message = refusal("plan --model 1558M --rps 1 --tokens 500 --p95 0.5")
    best = re.search(r"--p95 ([\d.]+)", message)[1]
    line = "plan --model 1558M --rps 1 --tokens 500 --only gke --p95"
    assert report(line, best)["options"]
    assert "The best is" in refusal(line, float(best) * 0.85)


@pytest.mark.parametrize("command", ["plan --rps 1", "gpus"])
@pytest.mark.parametrize("name", ["k80", "Tesla K80", "nvidia-tesla-k80", "P100"])
def test_a_retired_card_is_gone_and_has_a_successor(command, name):
    assert re.search(r"is gone.*the L4 \(nvidia-l4\) replaces it", refusal(command, "--gpu", name))


def test_a_deprecated_card_can_be_asked_for_until_its_end():
    before, after = (load_market(today=datetime.date(2027, month, 1)) for month in (7, 8))
    assert before.cards_called("t4") == ["nvidia-tesla-t4"]
    with pytest.raises(UserError, match="is gone"):
        after.cards_called("t4")


def test_a_model_is_known_by_any_name_or_form(checkpoint, tmp_path, tiny_model):
    (tmp_path / "packed").mkdir()
    forms = [
        shutil.make_archive(tmp_path / "packed" / "run", kind, checkpoint.parent)
        for kind in ("gztar", "zip")
    ]
    forms += [checkpoint, checkpoint.parent, checkpoint / "model-9", checkpoint / "hparams.json"]
    for source in ("345M", "355m", "gpt2-medium", "openai-community/gpt2-medium", *forms):
        assert find_model(str(source)).shape.parameters == 354_823_168
    assert [find_model(name).name for name in ("117M", "762M", "1.5B")] == ["124M", "774M", "1558M"]
    assert find_model(str(tiny_model)).shape.n_ctx == 128
    bundle = find_model(str(ROOT / "tests/fixtures/bundles/v1-float32"))
    assert (bundle.shape.n_embd, bundle.precision(gpu=False)) == (24, "float32")
    assert SIZES["124M"].parameters == 124_439_808


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--model gs://bucket/run1", "downloads nothing"),
        ("--model someone/model", "downloads nothing"),
        ("--model ''", "neither a size"),
        ("--tokens 1020", "window of 1024"),
        ("--rps nan", "not a number"),
        ("--rps 0", "not in the range"),
        ("--gpu rtx", "no card is called"),
        ("--only gke-mig --gpu l4", "L4: the card has no MIG"),
        ("--only gke-mig --gpu a100-40gb --model 1558M --concurrency 99", "of GPU memory"),
        ("--only gke-mps --gpu v100 --clients 9", "beside its system pods"),
        ("--only gke --service 'My Service' --manifest -", "lower-case"),
        ("--only cloud-run-l4 --manifest -", "deployed with `gpt2run deploy`"),
        ("--manifest - --json", "the same place"),
        ("--manifest /no/such/folder/x.yaml", "folder that exists"),
    ],
)
def test_bad_input_names_its_cause(words, message):
    assert message in refusal(f"plan --rps 1 {words}")


def test_a_broken_checkpoint_names_its_cause(checkpoint, tmp_path):
    (checkpoint / "hparams.json").write_text(json.dumps(HPARAMS | {"n_head": 7}))
    assert "7 heads" in refusal("plan --rps 1 --model", checkpoint)
    (checkpoint / "hparams.json").unlink()
    assert "model-9.index: expected the index" in refusal("plan --rps 1 --model", checkpoint)
    (tmp_path / "cut.tar").write_bytes(b"not a tar")
    assert "whole tar" in refusal("plan --rps 1 --model", tmp_path / "cut.tar")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prices_are_overridden_and_dated(tmp_path, encoding):
    path = tmp_path / "prices.toml"
    text = 'date = 2027-01-02\r\nregion = "europe-west4"\r\n[cloud_run]\r\nl4_s = "0"\r\n'
    path.write_bytes(f"# Not in €\r\n\r\n{text}".encode(encoding))
    found = report(L4, "--prices", path)
    assert found["options"][0]["cost_per_month"]["high"] == pytest.approx(0.3744 * 730)
    assert (found["prices"]["date"], found["prices"]["override_date"]) == (
        "2026-07-30",
        "2027-01-02",
    )
    borrowed = ["cloud_run.instance_vcpu_s", "cloud_run.instance_gib_s"]
    assert found["options"][0]["fallback_prices"] == borrowed
    assert any(f"us-central1's {borrowed[0]}" in note for note in found["notes"])
    assert "2027-01-02" in output(L4, "--prices", path)
    assert "--region=europe-west4" in output(L4, "--prices", path, "--commands=-")


@pytest.mark.parametrize(
    ("flag", "text", "message"),
    [
        ("--prices", "[cloud_run]\nl4_s = 0,5", "line 2"),
        ("--prices", "[cloud_run]\nl4 = 1", "unknown field `l4`"),
        ("--prices", "[cloud_run]\nl4_s = nan", "cloud_run.l4_s"),
        ("--prices", "[machines]\ng2-standard-4.spot = -1", "machines.g2-standard-4"),
        ("--prices", "[machines]\ng2-standrad-4.on_demand = 1", "no known machine"),
        ("--prices", "[cards]\nnvidia-l4.on_demand = 1", "no known card with a price of its own"),
        ("--prices", "```toml\n[cloud_run]\n```", "line 1"),
        ("--prices", "machines = 1", "machines"),
        ("--prices", "version = 2", "upgrade gpt2run"),
        ("--prices", 'region = "us-west1"', "no L4 in us-west1"),
        ("--hardware", "[cpu]\ngb_per_s = [0, 1]", "cpu.gb_per_s"),
    ],
)
def test_a_bad_override_names_its_cause(tmp_path, flag, text, message):
    (path := tmp_path / "own.toml").write_text(text)
    assert message in refusal(L4, flag, path)


def test_a_machine_with_more_vcpus_than_its_card_allows_is_not_used(tmp_path):
    (prices := tmp_path / "p.toml").write_text("[machines]\nmine.on_demand = 0.01")
    for vcpus, expected in ((12, "mine"), (16, "n1-standard-4")):
        text = f"[machines]\nmine = {{ vcpus = {vcpus}, memory_gib = 60 }}"
        (hardware := tmp_path / "h.toml").write_text(text)
        line = f"plan --rps 1 --only gke --gpu v100 --prices {prices} --hardware {hardware}"
        assert report(line)["options"][0]["machine"] == expected


def test_a_manifest_asks_only_for_the_names_that_were_not_given():
    assert "Fill in ACCOUNT where" in output(GKE, "--manifest=-", "--image=a", "--zone=z")
    assert "Fill in" not in output(GKE, "--manifest=-", "--image=a", "--zone=z", "--account=b")


def test_files_are_written_and_never_replaced_silently(tmp_path):
    paths = {"manifest": "s.yaml", "commands": "go.sh", "plot": "cost.svg"}
    flags = [f"--{flag}={tmp_path / name}" for flag, name in paths.items()]
    output(GKE, *flags)
    assert "gke, estimated" in (tmp_path / "cost.svg").read_text()
    (tmp_path / "s.yaml").write_text("mine")
    assert "--force" in refusal(GKE, *flags)
    assert (tmp_path / "s.yaml").read_text() == "mine"
    output(GKE, flags[0], "--force")
    assert yaml.safe_load((tmp_path / "s.yaml").read_text())["kind"] == "Service"


@pytest.mark.parametrize("kind", ["cloud-run-l4", "gke-mps"])
def test_a_users_text_stays_text_in_the_commands(kind, tmp_path):
    image = "a b'$(touch made)`touch made`\nEND\n;touch made"
    script = output(f"plan --rps 1 --only {kind} --commands -", "--image", image)
    stand_ins = 'gcloud() { printf "%s\\0" "$@"; }; kubectl() { [ "$1" != apply ] || cat; }\n'
    stand_ins += 'gpt2run() { gcloud "$@"; }\n'
    # With only cat and touch on the path, no real gcloud or kubectl can be reached.
    for name in ("cat", "touch"):
        (tmp_path / name).symlink_to(shutil.which(name))
    command = ["/bin/sh", "-c", stand_ins + script]
    shown = subprocess.check_output(command, cwd=tmp_path, env={"PATH": str(tmp_path)}, text=True)
    *words, applied = shown.split("\0")
    if applied:
        assert (
            yaml.safe_load(applied)["spec"]["template"]["spec"]["containers"][0]["image"] == image
        )
    else:
        assert f"--image={image}" in words
    assert not (tmp_path / "made").exists()


def test_neither_command_imports_tensorflow_or_opens_a_socket(checkpoint):
    script = """
import sys
sockets = []
sys.addaudithook(lambda event, _: sockets.append(event) if event.startswith("socket.") else None)
from gpt2run.cli import main
assert "gpt2run.planner" not in sys.modules
main(["plan", "--rps=1", "--only=cloud-run-l4", "--model", sys.argv[1]], standalone_mode=False)
main(["gpus", sys.argv[2]], standalone_mode=False)
print(sockets, sorted({"tensorflow", "huggingface_hub", "google.auth"} & sys.modules.keys()))
"""
    command = [sys.executable, "-c", script, checkpoint.parent, EXPORTS / "mig.prom"]
    shown = subprocess.check_output(command, text=True)
    assert "355M, requests" in shown and shown.endswith("[] []\n")
