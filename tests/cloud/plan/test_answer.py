"""The short answer: loads in people's words, the bill, and the command that deploys it."""

import json
import math
import pickle
import re
import shlex
import shutil
import zipfile
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2run.cli.deploy import command as deploy
from gpt2run.cli.options import settings_from
from gpt2run.cloud.deploy.bill import summary
from gpt2run.cloud.deploy.choices import Choices
from gpt2run.cloud.deploy.contents import Contents
from gpt2run.cloud.deploy.live import LiveService
from gpt2run.cloud.plan.demand import Traffic
from gpt2run.cloud.plan.sizes import SIZES, find_model
from gpt2run.errors import UserError
from tests.cloud.commands import MARKET, ROOT, output, refusal, report
from tests.support.checkpoints import SHAPE, WEIGHTS
from tests.support.models import tiny_shape, write_transformers

CPU = "plan --only cloud-run-cpu"
MONTH_S = 730 * 3600

pytestmark = pytest.mark.slow


def option(line, *more):
    return report(line, *more)["options"][0]


@pytest.mark.parametrize("more", ["", "--spike 20k/2h --busy-hours 8", "--model 1558M --p95 30"])
def test_a_quiet_sites_answer_comes_first_and_fits_a_screen(more):
    lines = output(f"plan --load 300/day {more}").splitlines()
    assert lines[0].startswith("Use Cloud Run with ")
    assert re.match(r"It costs .*\$[\d.]+ a month", lines[1])
    assert len(lines) <= 24 and max(map(len, lines[:-1])) <= 80
    assert lines[-1].startswith("  gpt2run deploy openai-community/gpt2")


def test_the_details_come_between_the_answer_and_the_command():
    short, long = (output(f"{CPU} --load 300/day {more}") for more in ("", "--details"))
    assert "Ruled out" in long and "Ruled out" not in short
    assert long.splitlines()[:3] == short.splitlines()[:3]
    assert long.splitlines()[-1] == short.splitlines()[-1]


@pytest.mark.parametrize(
    ("text", "requests", "seconds"),
    [
        ("300/day", 300, 86400),
        (" 1,500 a Day", 1500, 86400),
        ("2/s", 2, 1),
        ("0.5 per second", 0.5, 1),
        ("20k/2h", 20000, 7200),
        ("900 in 10 minutes", 900, 600),
        ("10000/month", 10000, MONTH_S),
        ("1.5M/month", 1_500_000, MONTH_S),
    ],
)
def test_a_load_is_read_as_people_write_it(text, requests, seconds):
    assert Traffic.parse(text, "--load") == (requests, seconds)


@given(st.text() | st.from_regex(r"[0-9,.]{1,20}k?/[0-9.]{0,3}(s|h|day|m)", fullmatch=True))
def test_any_text_is_a_load_or_a_clear_error(text):
    try:
        assert 0 < Traffic.parse(text, "--load").rps <= 10**5
    except UserError as error:
        assert str(error).startswith("--load: expected")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "--load 300/day"),
        ("--load 3/day --rps 1", "give the load once"),
        ("--load 300", "as 300/day"),
        ("--load 3/m", "as 300/day"),
        ("--load 1,5/s", "as 300/day"),
        ("--load 0/day", "from 3 requests a month"),
        ("--rps 1 --spike 5/0h", "--spike: expected"),
    ],
)
def test_a_bad_load_names_its_cause(words, message):
    assert message in refusal(f"plan {words}")


def test_a_days_count_is_a_total_and_a_minutes_is_a_rate():
    daily, by_minute = (
        report(f"{CPU} --busy-hours 6 --load {load}")["load"] for load in ("240/day", "60/min")
    )
    assert daily["requests_per_month"] == pytest.approx(10 * 730)
    assert by_minute["rps"] == 1


@pytest.mark.parametrize("billing", ["request", "instance"])
def test_a_spike_sets_the_instances_and_is_paid_for_only_while_it_lasts(billing):
    line = f"{CPU} --billing {billing} --concurrency 16 --load"
    usual, always = option(line, "1/min"), option(line, "100/s")
    spiked = option(line, "1/min", "--spike=360k/h")
    assert spiked["nodes"]["high"] * spiked["vcpus"] >= 16 > usual["vcpus"]
    assert spiked["p95_s"]["high"] <= 10
    costs = [each["cost_per_month"]["high"] for each in (usual, spiked, always)]
    assert costs[0] < costs[1] < costs[2] / 5


@pytest.mark.parametrize(
    ("billing", "free"),
    [
        ("request", 180_000 * 0.000024 + 360_000 * 0.0000025 + 2 * 0.40),
        ("instance", 240_000 * 0.000018 + 450_000 * 0.000002),
    ],
)
def test_a_busy_service_gets_the_whole_free_tier_once(billing, free):
    busy = option(f"{CPU} --rps 3 --billing {billing}")
    assert busy["cold_starts_per_month"] == 0
    assert busy["bill_per_month"]["high"] == pytest.approx(busy["cost_per_month"]["high"] - free)


def test_without_a_free_tier_the_bill_is_the_cost_and_the_cold_starts(tmp_path):
    keys = ("free_request_vcpu_s", "free_request_gib_s", "free_requests")
    (prices := tmp_path / "p.toml").write_text("".join(f"cloud_run.{key} = 0\n" for key in keys))
    line = f"{CPU} --load 96/day"
    assert option(line)["bill_per_month"]["high"] == 0
    quiet = option(line, "--prices", prices)
    starts = quiet["cold_starts_per_month"]
    assert starts == pytest.approx(4 * 730 / math.e)  # one request every 15 minutes
    start_s = quiet["cold_start_s"]["high"]
    each = start_s * (2 * 0.000024 + 0.0000025) + (start_s + 10) * 2 * 0.000024
    extra = quiet["bill_per_month"]["high"] - quiet["cost_per_month"]["high"]
    assert extra == pytest.approx(starts * each, rel=1e-3)


def test_billed_by_instance_a_rare_visit_pays_for_the_idle_time_after_it():
    rare = option(f"{CPU} --load 1/day --billing instance")
    hours = rare["cost_per_month"]["high"] / (rare["ceiling_per_month"] / 730)
    assert hours == pytest.approx(730 / 24 * 0.25, rel=0.02)


@pytest.mark.parametrize(
    ("size", "words"),
    [
        ("124M", "--load 300/day"),
        ("355M", "--rps 9 --only cloud-run-cpu"),
        ("774M", "--rps 1 --p95 90 --tokens 600 --only cloud-run-cpu --concurrency 4"),
        ("1558M", "--rps 20 --only cloud-run-l4"),
    ],
)
def test_deploy_makes_the_planned_service_and_gives_the_same_ceiling(size, words):
    found = report(f"plan --model {size} {words}")
    planned = found["options"][0]
    flags = deploy.make_context("deploy", found["deploy_command"][2:]).params
    settings = settings_from(flags)
    own = {name: flags[name] for name in ("gpu", "cpu", "billing", "max_instances", "scale_at")}
    choices = Choices("gpt2run", settings, frozenset(settings.model_fields_set), **own)
    bundle = SimpleNamespace(shape=SIZES[size], precision=planned["precision"], kl=0.0)
    service = choices.service(LiveService(), Contents({"model": bundle}))
    assert bool(service.scale_at) == (service.max_instances > 1)
    assert (service.cpu, service.memory_gib, service.max_batch, service.billing) == tuple(
        planned[key] for key in ("vcpus", "memory_gib", "concurrency", "billing")
    )
    worst = dict(summary(service, MARKET))["At worst"]
    assert worst.startswith(f"${planned['ceiling_per_month']:,.2f} a month")
    assert worst in " ".join(output(f"plan --model {size} {words}").split())


def test_the_last_line_runs_as_it_is_printed(tmp_path):
    bundle = shutil.copytree(ROOT / "tests/fixtures/bundles/v1-float32", tmp_path / "my model")
    planned = output(f"{CPU} --load 300/day --tokens 4 --prompt-tokens 4 --model", bundle)
    _, *words = shlex.split(planned.splitlines()[-1])
    [worst] = re.findall(r"At worst +\$[\d.]+", planned)
    assert worst in output("", *words, "--dry-run")


def test_a_models_own_template_gives_the_length(tmp_path):
    model = write_transformers(tmp_path / "model")
    (model / "template.toml").write_text("length = 36\n")
    line = f"{CPU} --load 300/day --model {model}"
    assert report(line)["load"]["new_tokens"] == 36
    assert report(line, "--tokens=50")["load"]["new_tokens"] == 50


def test_on_gke_the_ceiling_has_the_cluster_and_there_is_no_free_tier():
    found = report("plan --rps 2 --only gke --busy-hours 6")
    [pool] = found["options"]
    assert found["deploy_command"] is None
    assert pool["bill_per_month"] == pool["cost_per_month"]
    assert pool["ceiling_per_month"] == pytest.approx((0.7068 + 0.368) * 730)


def write_adapter(folder, base):
    folder.mkdir()
    (folder / "adapter_model.safetensors").touch()
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base}))
    return folder


def packed(folder):
    return shutil.make_archive(f"{folder}-packed", "zip", folder)


def test_an_adapter_has_the_size_of_its_base(tmp_path):
    export = write_transformers(tmp_path / "export", SHAPE, WEIGHTS)
    assert find_model(str(write_adapter(tmp_path / "a", "./export"))).shape.n_embd == SHAPE.n_embd
    (export / "config.json").unlink()
    assert "must give n_head" in refusal("plan --rps 1 --model", export)
    stock = write_adapter(tmp_path / "b", "gpt2-medium")
    assert [find_model(str(each)).name for each in (stock, packed(stock))] == ["355M"] * 2
    other = packed(write_adapter(tmp_path / "c", "someone/model"))
    assert f"{other} is an adapter for 'someone/model'" in refusal("plan --rps 1 --model", other)


def test_nanogpts_file_gives_its_own_sizes(tmp_path):
    sizes = {"n_layer": 6, "n_head": 6, "n_embd": 384, "block_size": 256, "vocab_size": 65}
    (folder := tmp_path / "out").mkdir()
    with zipfile.ZipFile(folder / "ckpt.pt", "w") as file:
        file.writestr("ckpt/data.pkl", pickle.dumps({"model": {}, "model_args": sizes}, 2))
    for source in (folder, folder / "ckpt.pt", packed(folder)):
        shape = find_model(str(source)).shape
        assert (shape.n_layer, shape.n_embd, shape.n_ctx, shape.n_vocab) == (6, 384, 256, 65)


def test_an_archive_is_planned_as_its_folder_is(tmp_path):
    export = write_transformers(tmp_path / "export", SHAPE, WEIGHTS)
    (export / "template.toml").write_text("length = 7")
    assert find_model(packed(export)) == find_model(str(export))
    assert find_model(packed(export)).length == 7


def test_without_a_config_the_tensors_give_the_sizes(tmp_path):
    shape = tiny_shape(n_embd=768, n_head=12, n_layer=1, end_id=0)
    (write_transformers(tmp_path, shape) / "config.json").unlink()
    assert find_model(str(tmp_path)).shape == shape
