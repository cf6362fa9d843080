"""The files that releases shipped open whole: every value in them is read and kept."""

import tomllib

import msgspec
import pytest

from gpt2run.client.gallery import Gallery
from gpt2run.cloud.market.market import load_market
from gpt2run.text.filenames import ITEMS_FILE
from gpt2run.text.template_file import read_template
from tests.cloud.commands import ROOT, report

RELEASED = ROOT / "tests/fixtures/v0.1"


def assert_holds(opened, written):
    if isinstance(written, dict):
        for key, value in written.items():
            assert_holds(opened[key], value)
    else:
        assert opened == written


def assert_whole(opened, path):
    written = tomllib.loads(path.read_text("utf-8"))
    assert_holds(*(msgspec.json.decode(msgspec.json.encode(each)) for each in (opened, written)))


def test_its_prices_and_hardware_open_whole_and_keep_the_free_tier():
    prices, hardware = RELEASED / "prices.toml", RELEASED / "hardware.toml"
    market = load_market(prices, hardware)
    assert_whole(market.prices, prices)
    assert_whole(market.hardware, hardware)
    line = f"plan --load 300/day --only cloud-run-cpu --prices {prices} --hardware {hardware}"
    [option] = report(line)["options"]
    assert option["cold_start_s"]["low"] > 6
    assert option["bill_per_month"]["high"] == 0


@pytest.mark.parametrize("name", ["reddit-titles.toml", "trading-cards.toml"])
def test_its_templates_open_whole(name):
    assert_whole(read_template(RELEASED / name), RELEASED / name)


def test_the_prices_and_hardware_of_release_0_2_open_whole():
    prices, hardware = (RELEASED.with_name("v0.2") / f"{n}.toml" for n in ("prices", "hardware"))
    market = load_market(prices, hardware)
    assert_whole(market.prices, prices)
    assert_whole(market.hardware, hardware)


def test_a_site_of_release_0_3_opens_with_its_items_and_its_withdrawal():
    template = read_template(RELEASED.with_name("v0.3") / "site.toml")
    gallery = Gallery("potions", template, template.page_files[ITEMS_FILE])
    assert [gallery.item(row).title for row in gallery.rows({})] == ["Crow Wine"]
    assert (template.site.accent, template.site.live) == ("7c3aed", False)


def test_its_bench_result_makes_a_plan():
    bench = ROOT / "tests/fixtures/bench-v1.json"
    [option] = report("plan --rps 1 --only cloud-run-cpu --bench", bench)["options"]
    assert bench.name in option["speed_source"]
