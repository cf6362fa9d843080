"""What holds of every plan. The limits here are written out again, apart from the data files."""

import bisect
import math
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2run.cloud.plan import deployment
from gpt2run.cloud.plan.demand import Demand
from gpt2run.cloud.plan.latency import Lengths, full_rate, in_flight, p95_s
from gpt2run.cloud.plan.offers import KINDS, Offer, OfferSearch
from gpt2run.cloud.plan.quotes import Quote
from gpt2run.cloud.plan.search import make_plan
from gpt2run.cloud.plan.sizes import SIZES, PlannedModel
from gpt2run.cloud.service import cloud_run
from gpt2run.errors import UserError
from gpt2run.models.memory import MemoryBudget
from tests.cloud.commands import MARKET, output
from tests.conftest import TEST_DATA
from tests.deploy import validators
from tests.deploy.gcloud import command_problems, commands_in

# vCPUs, GiB, and the GB of the card.
MACHINES = {f"g2-standard-{n}": (n, 4 * n, 24) for n in (4, 8, 12, 16, 32)} | {
    "n1-standard-4": (4, 15, 16),
    "n1-standard-8": (8, 30, 16),
    "a2-highgpu-1g": (12, 85, 40),
    "a2-ultragpu-1g": (12, 170, 80),
    "a3-highgpu-1g": (26, 234, 80),
}
LENGTHS = Lengths(16, 100)

pytestmark = pytest.mark.slow


def offers_of(search):
    return [each for each in search.offers(KINDS, ()) if isinstance(each, Offer)]


def budgets(demand, kinds):
    try:
        plan = make_plan(
            OfferSearch(MARKET, PlannedModel(SIZES["355M"]), LENGTHS), demand, kinds, ["nvidia-l4"]
        )
    except UserError:
        return {}
    return {quote.offer.kind: quote.budget for quote in plan.ranked}


OFFERS = offers_of(OfferSearch(MARKET, PlannedModel(SIZES["355M"]), LENGTHS))
loads = st.floats(-2, 2.5).map(lambda power: 10**power)
targets = st.floats(-0.3, 1.5).map(lambda power: 10**power)
factors = st.floats(1, 4)


@settings(max_examples=25)
@given(loads, targets, factors, factors, st.sampled_from([3, 24]), st.sampled_from(KINDS[:4]))
def test_more_load_or_a_tighter_target_never_costs_less(rps, p95, more, tighter, hours, kind):
    easy = Demand(rps, LENGTHS, p95, hours)
    before = budgets(easy, [kind]).get(kind, math.inf)
    for hard in (easy._replace(rps=rps * more), easy._replace(p95_s=p95 / tighter)):
        assert budgets(hard, [kind]).get(kind, math.inf) >= before


@settings(max_examples=20)
@given(st.sampled_from(OFFERS), loads, targets, factors, factors)
def test_both_ends_of_an_offers_cost_rise_and_it_meets_its_target(offer, rps, p95, more, tighter):
    easy = Quote(offer, Demand(rps, LENGTHS, p95), MARKET)
    hard = Quote(offer, Demand(rps * more, LENGTHS, p95 / tighter), MARKET)
    assert easy.floor <= easy.budget <= hard.budget
    if hard.nodes:
        assert easy.lowest <= easy.month.low <= hard.month.low <= hard.month.high
        assert hard.p95.low <= hard.p95.high <= hard.demand.p95_s


@settings(max_examples=16)
@given(
    st.sampled_from(list(SIZES)),
    st.sampled_from([None, "float32"]),
    st.none() | st.integers(1, 128),
    st.none() | st.integers(2, 48),
)
def test_no_offer_breaks_a_platform_limit(size, stored, concurrency, clients):
    shape = SIZES[size]
    offers = offers_of(
        OfferSearch(MARKET, PlannedModel(shape, stored), LENGTHS, (), concurrency, clients)
    )
    assert offers
    for offer in offers:
        service, gpu = offer.service, offer.service.gpu
        budget = MemoryBudget.on_host(service.memory_gib * 2**30, precision=offer.precision)
        if offer.billing == "node":
            vcpus, gib, card_gb = MACHINES[offer.machine]
            assert offer.containers * service.cpu <= vcpus - 0.5
            assert offer.containers * service.memory_gib <= 0.93 * gib - 2
            assert not MARKET.retirement(gpu.type)
        else:
            least, most, card_gb = *validators.CLOUD_RUN_GIB[service.cpu], 24
            assert least <= service.memory_gib <= most
        if gpu:
            limit = card_gb * 2**30 // offer.containers
            if gpu.partition:
                limit = min(limit, int(gpu.partition[3:-2]) * 2**30)
            if gpu.sharing:
                cap = int(service.settings["gpu_memory"][:-3]) * 2**20
                assert cap < limit
                limit = cap
            budget = MemoryBudget.on_gpu(limit)
        plan = budget.plan(shape, offer.precision, service.max_batch)  # the server's own check
        assert plan.max_batch == (concurrency or service.max_batch)
        assert budget.contexts(shape, offer.precision) >= plan.max_batch


@pytest.mark.parametrize("kind", KINDS[2:])
@pytest.mark.parametrize("load", ["--rps 0.01", "--rps 40 --model 355M --spot --busy-hours 8"])
def test_the_manifest_passes_the_deployments_validation(kind, load):
    manifest = yaml.safe_load(output(f"plan {load} --p95 30 --only {kind} --manifest -"))
    assert validators.knative_problems(manifest, TEST_DATA and Path(TEST_DATA)) == []


@pytest.mark.parametrize("kind", KINDS[2:])
def test_the_commands_are_gclouds(kind):
    commands = commands_in(output(f"plan --rps 0.01 --p95 30 --spot --only {kind} --commands -"))
    assert commands
    assert [problem for words in commands for problem in command_problems(words)] == []


def test_the_deployment_is_the_plan():
    for offer in {(each.kind, each.billing): each for each in reversed(OFFERS)}.values():
        quote, names = Quote(offer, Demand(40, LENGTHS, 60), MARKET), deployment.Names()
        service = deployment.service_of(quote, names)
        assert service.max_instances == quote.nodes * offer.containers
        if offer.billing == "node":
            assert f"--max-nodes={quote.nodes}" in deployment.cluster_commands(quote, names)[0]
            continue
        words = cloud_run.deploy_command(service, "us-central1", "ACCOUNT")
        assert validators.cloud_run_problems(words) == []
        assert ("--no-cpu-throttling" in words) == (offer.billing == "instance")


@pytest.mark.parametrize("p95", [3, 8, 60])
def test_an_autoscaler_with_the_planned_target_runs_the_planned_containers(p95):
    """It runs the fewest containers that leave each with no more requests than its target."""
    quotes = [Quote(offer, Demand(40, LENGTHS, p95), MARKET) for offer in OFFERS[::9]]
    for quote in (met := [each for each in quotes if each.nodes and each.nodes > 1]):
        slow = quote.container(quote.offer.speeds.slow)
        planned = quote.nodes * quote.offer.containers

        def is_enough(count, slow=slow, target=quote.scale_at):
            return 40 / count < full_rate(slow) and in_flight(slow, 40 / count) <= target

        running = 1 + bisect.bisect(range(1, 2 * planned), False, key=is_enough)
        assert math.ceil(running / quote.offer.containers) == pytest.approx(
            quote.nodes, rel=0.05, abs=1
        )
        assert p95_s(slow, 40 / min(running, planned)) <= 1.05 * p95
    assert met
