"""The figures in the docs are the commands' and the arithmetic's own."""

import re

import pytest

from gpt2run.cloud.plan.sizes import SIZES, bundle_bytes
from gpt2run.cloud.service.presets import sized_for
from gpt2run.console.wording import size_text, span
from gpt2run.models import memory
from tests.cloud.commands import ROOT, invoke, report

PAGES = {path.stem: path.read_text() for path in ROOT.glob("docs/reference/*.md")}
EXAMPLE = re.compile(r"```console\n\$ gpt2run ((?:[^\n]*\\\n)*[^\n]*)\n(.*?)```", re.DOTALL)


def row(*cells):
    return f"| {' | '.join(map(str, cells))} |"


def hardware_rows(size):
    shape = SIZES[size]
    service = sized_for([(shape, "int8")])

    def needs(precision, budget, batch):
        weights, slot = (
            memory.resident_bytes(shape, precision),
            memory.context_bytes(shape, precision),
        )
        return map(
            size_text,
            (
                weights,
                slot,
                budget.limit_for(weights + slot),
                budget.limit_for(weights + batch * slot),
            ),
        )

    files = [bundle_bytes(shape, precision) for precision in ("int8", "float16", "float32")]
    return [
        row(
            size,
            *needs("int8", memory.MemoryBudget.on_host(0), 16),
            f"{service.cpu} vCPU, {service.memory_gib}Gi",
        ),
        row(size, *needs("float16", memory.MemoryBudget.on_gpu(0), 32)),
        row(size, *(f"{size_text(each)}, {each * 8 / 600e6:.0f} s" for each in files)),
    ]


def cores_row(size):
    line = f"plan --model {size} --rps 0.1 --p95 20 --only cloud-run-cpu --concurrency 16"
    [option] = report(line)["options"]
    ranges = (option[key] for key in ("node_tokens_per_s", "p95_s"))
    return row(size, option["machine"], *(span(each["low"], each["high"]) for each in ranges))


@pytest.mark.parametrize("page", ["cost", "gpu-costs"])
def test_each_example_is_what_the_command_prints(page, monkeypatch):
    """A line of three dots stands for any lines."""
    monkeypatch.chdir(ROOT)
    examples = EXAMPLE.findall(PAGES[page])
    assert len(examples) == PAGES[page].count("```console") > 0
    for command, quoted in examples:
        pattern = ".*".join(map(re.escape, quoted.split("...\n")))
        shown = invoke(command.replace("\\\n", " ")).output
        assert re.fullmatch(pattern, shown, re.DOTALL), shown


def test_the_example_prices_work_as_copied_from_a_browser(tmp_path):
    copied = re.search(r"```toml(.*?)```", PAGES["cost"], re.DOTALL)[1].replace(" =", "\xa0=")
    (path := tmp_path / "prices.toml").write_text(copied, "utf-8")
    assert report("gpus --gpu l4 --prices", path)["cards"][0]["cost_per_hour"] == 0.78


@pytest.mark.parametrize("size", SIZES)
def test_what_each_size_needs_is_the_servers_arithmetic(size):
    for line in [*hardware_rows(size), cores_row(size)]:
        assert line in PAGES["sizes"]


def test_every_key_of_the_plans_json_is_documented():
    found = report("plan --load 300/day --only cloud-run-cpu")
    keys = [*found, *found["load"], *found["options"][0]]
    assert [key for key in keys if not re.search(rf"`{key}(\[\])?`", PAGES["cost"])] == []
