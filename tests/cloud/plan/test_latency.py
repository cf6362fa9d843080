"""The simulation is the engine, and a calibration recovers the speed that made its results."""

import json
import math

import pytest

from gpt2run.cloud.plan.calibrate import read_calibrations
from gpt2run.cloud.plan.latency import (
    Container,
    Lengths,
    alone_s,
    bench_arrivals,
    closed_loop,
    full_rate,
    jittered_p95_s,
    p95_s,
    simulate,
)
from gpt2run.cloud.plan.sizes import SIZES
from gpt2run.cloud.plan.speed import Speed, cpu_speeds
from gpt2run.engine.admission.costs import StepCost, work_of
from gpt2run.engine.types import Job
from gpt2run.loadtest.traffic import poisson, scattered
from tests.cloud.commands import MARKET, TRUE_SPEED, output, refusal, report, write_bench
from tests.support.fakes import Rig

SUM_BACKEND = Speed((0.01, 0.001, 0.001, 0, 0), 0, 8)
L4 = {"device": "gpu", "precision": "float16", "kernels": "portable", "hardware": "NVIDIA L4"}
GPU_SPEED = Speed((3e-3, 5e-5, 3e-5, 2e-7, 1e-9), 4e-3, 128)


@pytest.mark.parametrize("lengths", [Lengths(1, 1), Lengths(3, 20), Lengths(8, 5), Lengths(29, 12)])
@pytest.mark.parametrize("rate", [2, 9, 60])
def test_each_request_takes_as_long_as_in_the_real_engine(lengths, rate):
    arrivals = list(poisson(rate, 40 / rate))
    rig, groups = Rig(max_batch=4, max_queue=100), []
    rig.clock.now = 0.0
    for due in arrivals:
        while rig.engine.occupancy() != (0, 0) and rig.clock.now < due:
            rig.step()
        rig.clock.now = max(rig.clock.now, due)
        groups.append(rig.submit(Job([[1] * lengths.prompt_tokens], lengths.new_tokens)))
    rig.run()
    real = [rig.finished_at[group] - due for group, due in zip(groups, arrivals, strict=True)]
    assert simulate(Container(SUM_BACKEND, 4, lengths), arrivals).latencies_s == pytest.approx(real)


def test_a_stride_costs_the_sum_of_its_steps():
    run = simulate(Container(Speed((0, 0, 0, 1, 0), 5, 8), 1, Lengths(1, 10)), [0.0])
    assert run.seconds == 5 + sum(range(10))


@pytest.mark.parametrize(
    "lengths", [(6, 64), (300, 10), (100, 300), (128, 32), (900, 1), (900, 60)]
)
@pytest.mark.parametrize(("batch", "chunk"), [(1, 64), (4, 64), (8, 24), (16, 64)])
def test_the_full_rate_is_what_a_crowded_server_does(lengths, batch, chunk):
    container = Container(TRUE_SPEED._replace(prefill_chunk=chunk), batch, Lengths(*lengths))
    run = closed_loop(container, 2 * batch, 160)
    assert full_rate(container) == pytest.approx(160 / run.seconds, rel=0.05)


def test_one_result_predicts_other_loads(tmp_path):
    [fitted] = read_calibrations([write_bench(tmp_path / "b.json")], MARKET, SIZES["124M"])
    assert fitted.misfit < 0.03
    for lengths in (Lengths(24, 160), Lengths(128, 32), Lengths(16, 100)):
        true, ours = (Container(speed, 16, lengths) for speed in (TRUE_SPEED, fitted.speed))
        rate = 0.4 * full_rate(true)
        assert full_rate(ours) == pytest.approx(full_rate(true), rel=0.15)
        assert p95_s(ours, rate) == pytest.approx(p95_s(true, rate), rel=0.25)


def test_a_poor_fit_widens_the_range_by_its_error(tmp_path):
    path = write_bench(tmp_path / "b.json")
    line = f"plan --rps 1 --only cloud-run-cpu --concurrency 16 --billing instance --bench {path}"

    def widths():
        options = (report(line, *more)["options"][0] for more in ([], ["--model=355M"]))
        speeds = (option["node_tokens_per_s"] for option in options)
        return [speed["high"] / speed["low"] for speed in speeds]

    good, result = widths(), json.loads(path.read_text())
    result["points"][1]["tokens_per_s"] *= 0.55  # as if a neighbour had woken up
    path.write_text(json.dumps(result))
    [fitted] = read_calibrations([path], MARKET, SIZES["124M"])
    assert fitted.misfit > 0.2
    assert widths() == pytest.approx([each * (1 + fitted.misfit) ** 2 for each in good], rel=0.02)
    assert "The fit misses a level" in output(line)


@pytest.mark.parametrize("tail", [1, 1.2, 1.5])
def test_a_results_tail_is_in_the_p95_of_a_quiet_site(tmp_path, tail):
    path = write_bench(tmp_path / "b.json")
    result = json.loads(path.read_text())
    for point in result["points"]:
        point["latency_s"]["p95"] *= tail
    path.write_text(json.dumps(result))
    [option] = report("plan --load 300/day --only cloud-run-cpu --bench", path)["options"]
    [fitted] = read_calibrations([path], MARKET, SIZES["124M"])
    alone = alone_s(fitted.speed, Lengths(16, 100))
    assert option["p95_s"]["high"] == pytest.approx(tail * alone, rel=0.03)


def test_jitter_adds_little_to_a_tail_that_is_long_already():
    queued = [1 + n / 50 for n in range(100)]
    assert jittered_p95_s([2.0] * 100, 0.1) == pytest.approx(2 * math.exp(0.1645), rel=1e-3)
    assert jittered_p95_s(queued, 0) == queued[94] < jittered_p95_s(queued, 0.1) < 1.06 * queued[94]


def test_an_open_level_is_replayed_with_the_arrivals_that_bench_sends():
    container = Container(TRUE_SPEED, 16, Lengths(16, 100))
    assert bench_arrivals(container, 4, 48) == simulate(container, scattered(48, 12))


def test_the_assumed_ranges_hold_what_two_zen_3_vcpus_did():
    fast, slow = cpu_speeds(MARKET.hardware.cpu, SIZES["124M"], "int8", 2)[:2]
    for spans, least_ms, most_ms in (
        ([(40, 1)], 5, 6.3),
        ([(40, 1)] * 16, 16, 17),
        ([(0, 64)], 35, 35),
    ):
        low, high = (1000 * StepCost(each.each_s).predict(work_of(spans)) for each in (fast, slow))
        assert low < least_ms <= most_ms < high
    start = report("plan --load 300/day --only cloud-run-cpu")["options"][0]["cold_start_s"]
    assert start["low"] < 1 < start["high"]


def test_a_result_is_measured_only_where_it_was_taken(tmp_path):
    line = f"plan --rps 6 --p95 3 --only cloud-run-cpu --bench {write_bench(tmp_path / 'b.json')}"
    [same] = report(line)["options"]
    assert (same["machine"], same["p95_s"]["basis"]) == ("2 vCPU", "measured")
    assert same["node_tokens_per_s"]["low"] == same["node_tokens_per_s"]["high"]
    assert same["cold_start_s"]["basis"] == "estimated"
    [larger] = report(line, "--model=355M", "--p95=20")["options"]
    assert larger["p95_s"]["basis"] == "estimated"
    assert "carried to another size" in larger["speed_source"]
    [quicker] = report(line, "--p95=0.3", "--rps=0.1")["options"]
    assert "another number of cores" in quicker["speed_source"]


def test_sharing_adds_throughput_only_if_that_was_measured(tmp_path):
    line = "plan --rps 1 --gpu l4 --concurrency 16 --clients 2 --only gke --only gke-mps"
    whole = write_bench(tmp_path / "whole.json", GPU_SPEED, **L4)
    shared = write_bench(tmp_path / "s.json", GPU_SPEED.slowed(1.2), **L4, sharing="mps", clients=2)

    def speeds(*more):
        return {each["kind"]: each["node_tokens_per_s"] for each in report(line, *more)["options"]}

    for found in (speeds(), speeds("--bench", whole)):
        assert found["gke-mps"]["high"] <= found["gke"]["high"] + 1e-3
        assert found["gke-mps"]["basis"] == "estimated"
    found = speeds("--bench", whole, "--bench", shared)
    assert found["gke-mps"]["basis"] == "measured"
    assert found["gke-mps"]["low"] == pytest.approx(found["gke"]["high"] * 2 / 1.2, rel=0.05)


def test_a_slices_result_is_used_for_that_slice(tmp_path):
    facts = L4 | {"hardware": "a 1g.5gb slice of NVIDIA A100-SXM4-40GB"}
    bench = write_bench(tmp_path / "b.json", GPU_SPEED, **facts)
    line = "plan --rps 60 --only gke --only gke-mig --gpu a100-40gb --bench"
    found = {each["mig_profile"]: each["p95_s"]["basis"] for each in report(line, bench)["options"]}
    assert found == {None: "estimated", "1g.5gb": "measured"}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda r: r["server"].pop("threads"), "does not describe its server"),
        (lambda r: r["server"].update(parameters=7), "a model of 7 parameters"),
        (lambda r: r["server"].update(L4, hardware="NVIDIA L40S"), "no known card"),
        (lambda r: r["server"].update(sharing="mps"), "2 to 48 clients"),
        (lambda r: r["workload"].update(model="other"), "default model"),
        (lambda r: r["workload"].update(new_tokens=10**9), "longer than the window"),
        (lambda r: [p.update(good=0) for p in r["points"]], "no level"),
        (lambda r: [p.update(tokens_per_s=math.inf) for p in r["points"]], "no level"),
    ],
)
def test_a_result_that_cannot_be_used_says_why(tmp_path, damage, message):
    path = write_bench(tmp_path / "b.json")
    damage(result := json.loads(path.read_text()))
    path.write_text(json.dumps(result))
    assert message in refusal("plan --rps 1 --bench", path)
