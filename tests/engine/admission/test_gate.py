"""Admission by deadline, on a fake clock."""

import contextlib
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2run.engine.admission.costs import Costs, StepCost, work_of
from gpt2run.engine.admission.forecast import forecast
from gpt2run.engine.types import Job, Refused
from tests.support.fakes import Rig, SumBackend, sums

# SumBackend's step takes 10 ms, and 1 ms more for each token fed.
EXACT = (0.01, 0.001, 0.001, 0, 0)


def refusal(rig, job):
    with pytest.raises(Refused) as caught:
        rig.submit(job)
    return caught.value.refusal


def forecast_and_truth(sizes, head_start):
    rig = Rig(max_queue=99)
    groups = [rig.submit(Job([[1] * prompt], new, samples=n)) for prompt, new, n in sizes]
    rig.step(head_start)
    now, scheduler = rig.clock.now, rig.engine.scheduler
    ends_s = forecast(groups, scheduler, Costs(rig.card, StepCost(EXACT))).ends_s
    rig.run()
    return [(end_s, rig.finished_at[group] - now) for group, end_s in ends_s.items()]


@given(st.lists(st.integers(1, 60), min_size=1, max_size=12), st.integers(0, 9))
def test_with_the_true_costs_and_no_prefill_the_forecast_is_what_happens(lengths, head_start):
    for predicted_s, true_s in forecast_and_truth([(1, new, 1) for new in lengths], head_start):
        assert predicted_s == pytest.approx(true_s)


@given(
    st.lists(
        st.tuples(st.integers(1, 40), st.integers(10, 30), st.integers(1, 3)),
        min_size=1,
        max_size=9,
    ),
    st.integers(0, 9),
)
def test_the_forecast_of_any_mix_of_prompts_and_samples_ends_near_the_truth(sizes, head_start):
    predicted_s, true_s = map(max, zip(*forecast_and_truth(sizes, head_start), strict=True))
    assert predicted_s == pytest.approx(true_s, rel=0.25)


def test_costs_are_learnt_from_timings_and_a_pause_barely_moves_them():
    truth, cost = (
        StepCost((0.004, 2e-4, 1e-4, 2e-6, 1e-7)),
        StepCost((0.02, 1e-3, 1e-3, 6e-6, 8e-7)),
    )
    generator = random.Random(0)

    def some_work():
        spans = [(generator.randrange(900), 1) for _ in range(generator.choice([1, 4, 16]))]
        return work_of(spans + [(generator.randrange(900), 64)] * (generator.random() < 0.3))

    for work in (some_work() for _ in range(3000)):
        cost.learn(work, truth.predict(work) * generator.uniform(0.9, 1.1))
    cost.learn(some_work(), 3600)
    for work in (some_work() for _ in range(50)):
        assert cost.predict(work) == pytest.approx(truth.predict(work), rel=0.25)


@settings(max_examples=10)
@given(st.integers(0, 99), st.booleans())
def test_at_three_times_capacity_all_that_is_admitted_is_whole_and_on_time(seed, mixed):
    rig, generator = Rig(max_queue=64), random.Random(seed)
    batch_s = 20 * 0.014
    started_at, admitted = rig.clock.now, []
    arrives_at = started_at
    for _ in range(300):
        arrives_at += generator.expovariate(3 * 4 / batch_s)
        rig.run_until(arrives_at)
        prompt, new = (generator.randint(1, 30), generator.randint(1, 35)) if mixed else (1, 20)
        with contextlib.suppress(Refused):
            admitted.append(rig.submit(Job([[1] * prompt], new, deadline_s=2.5 * batch_s)))
    rig.run()
    assert len(admitted) < 200
    assert all(rig.finish(t) == "length" and rig.finished_at[t] <= t.cut_at for t in admitted)
    if not mixed:
        assert len(admitted) / (rig.clock.now - started_at) > 0.8 * 4 / batch_s


def test_a_machine_whose_speed_swings_keeps_its_promises_after_the_first_slow_spell():
    rig, admitted = Rig(max_queue=64), []
    for tick in range(1000):
        rig.backend.step_s = 0.01 if tick // 100 % 2 else 0.017
        rig.run_until(rig.clock.now + 0.02)
        with contextlib.suppress(Refused):
            group = rig.submit(Job([[1]], 20, deadline_s=1.5))
            admitted += [group] * (tick >= 100)
    rig.run()
    assert len(admitted) > 150
    assert {rig.finish(group) for group in admitted} == {"length"}


def test_a_request_that_would_make_an_admitted_one_late_is_refused():
    rig = Rig()
    rig.submit(Job([[1]], 100, deadline_s=1.5))
    rig.step()
    assert "another request's deadline" in refusal(rig, Job([[1] * 800], 1)).message
    rig.submit(Job([[1]], 5))


def test_retrying_after_the_stated_time_succeeds_and_much_sooner_does_not():
    for limits, job in (({"max_queue": 0}, Job([[1]], 9)), ({}, Job([[1]], 9, deadline_s=1))):
        rig = Rig(max_batch=1, **limits)
        rig.submit(Job([[1]], 400))
        began_at, wait_s = rig.clock.now, refusal(rig, job).retry_after_s
        rig.run_until(began_at + 0.6 * wait_s)
        assert refusal(rig, job).code == "overloaded"
        rig.run_until(began_at + 1.02 * wait_s)
        rig.submit(job)


def test_a_request_that_could_not_finish_even_alone_is_told_so():
    refused = refusal(Rig(), Job([[1]], 100, deadline_s=0.5))
    assert (refused.code, refused.retry_after_s) == ("deadline_impossible", None)
    assert "even alone" in refused.message


def test_a_slow_spell_that_has_passed_does_not_refuse_for_ever():
    rig, job = Rig(), Job([[1]], 100, deadline_s=2)
    rig.backend.step_s *= 5
    rig.complete(Job([[1]], 200))
    rig.backend.step_s /= 5
    assert refusal(rig, job).code == "deadline_impossible"
    rig.clock.now += 11
    assert len(rig.complete(job)) == 100


def test_a_deadline_that_is_missed_all_the_same_returns_the_text_so_far():
    rig = Rig(max_batch=1)
    running, waiting = (rig.submit(Job([[1]], 20, deadline_s=1)) for _ in range(2))
    rig.backend.step_s = 0.099
    rig.run()
    assert rig.finish(running) == rig.finish(waiting) == "deadline"
    assert rig.tokens(running) in (sums([1], 10), sums([1], 11))


def test_the_default_deadline_never_refuses_or_cuts_on_an_idle_server():
    rig = Rig(SumBackend(), default_deadline_s=0.1)
    group = rig.submit(Job([[1]], 1023))
    rig.backend.step_s *= 100
    assert len(rig.run().tokens(group)) == 1023


@pytest.mark.parametrize("own_s", [None, 1000])
@pytest.mark.parametrize("tokens", [50, 1000])
def test_the_owners_deadline_always_holds(own_s, tokens):
    rig = Rig(SumBackend(), default_deadline_s=1, longest_s=1)
    group = rig.submit(Job([[1]], tokens, deadline_s=own_s))
    rig.backend.step_s = 0.1
    assert rig.run().finish(group) == "deadline"
    assert rig.finished_at[group] - group.arrived_at < 1.3


def test_the_default_deadline_bounds_the_wait_on_a_busy_server():
    rig = Rig(max_batch=1, default_deadline_s=1)
    rig.submit(Job([[1]], 500))
    assert refusal(rig, Job([[1]], 5)).code == "overloaded"


@pytest.mark.parametrize("tightness", [1.05, 1.3, 1.6])
def test_one_tight_deadline_does_not_shut_the_gate(tightness):
    rig = Rig(max_batch=16)
    tight = rig.submit(
        Job([[1]], 600, deadline_s=tightness * Rig().submit(Job([[1]], 600)).alone_s)
    )
    while tight not in rig.finished_at:
        rig.submit(Job([[2]], 10))
        rig.step(11)
    assert len(rig.finished_at) > 40


def test_a_newcomer_that_only_queues_is_not_blamed_for_anothers_lateness():
    rig = Rig(max_batch=1)
    rig.submit(Job([[1]], 100, deadline_s=1.15))
    rig.step()
    rig.submit(Job([[1]], 5))


def test_the_servers_own_delay_is_not_the_callers_fault():
    rig = Rig()
    late = Job([[1]], 10, deadline_s=0.5, arrived_at=rig.clock.now - 0.45)
    assert refusal(rig, late).code == "overloaded"
    job = Job([[1]], 10, deadline_s=0.3)
    with pytest.raises(Refused, match="must be loaded first") as caught:
        rig.submit(job, "b")
    rig.run_until(rig.clock.now + caught.value.refusal.retry_after_s + 0.05)
    group = rig.submit(job, "b")
    assert rig.run().finish(group) == "length"


def test_a_pause_during_a_load_barely_moves_its_forecast():
    rig = Rig()
    costs = Costs(rig.card, StepCost(EXACT))
    costs.learn_load(rig.card, 0.5)
    costs.learn_load(rig.card, 3600)
    assert costs.load_s(rig.card) <= 1


def test_scoring_a_prompt_is_priced():
    rig = Rig()
    plain = rig.submit(Job([[1] * 500], 1))
    scored = rig.submit(Job([[1] * 500], 1, top_logprobs=1, score_prompt=True))
    assert scored.alone_s > 1.5 * plain.alone_s


def test_the_margin_follows_the_forecasts_error():
    cost, work = StepCost(EXACT), work_of([(0, 1)])
    for _ in range(6000):
        cost.learn(work, 0.011)
    steady = cost.margin
    for _ in range(100):
        cost.learn(work, 0.016)
    assert steady < 1.12 < 1.4 < cost.margin


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(5, 60)), min_size=30, max_size=30))
def test_every_request_that_an_outlook_covers_is_refused(requests):
    rig = Rig(max_queue=64)
    for client, length in requests:
        try:
            rig.submit(Job([[1] * 5], length, deadline_s=1.5, client=client))
        except Refused as refused:
            if outlook := refused.refusal.outlook:
                other = "c" if outlook.any_client else client
                least = Job([[1]], max(1, outlook.least_tokens), deadline_s=1.5, client=other)
                assert refusal(rig, least).code == "overloaded"


def test_a_long_prompts_refusal_says_nothing_of_other_requests():
    rig = Rig(max_batch=1)
    rig.submit(Job([[1]], 50))
    assert refusal(rig, Job([[1] * 400], 5, deadline_s=1.3)).outlook is None


def test_a_refused_request_evicts_no_model_that_is_in_use():
    rig, job = Rig(weights_budget_bytes=1), Job([[1]], 10, deadline_s=0.3)
    for pause_s, loads in ((0, []), (11, [("b", ["a"])])):
        rig.complete(job)
        rig.clock.now += pause_s
        with pytest.raises(Refused, match="must be loaded first"):
            rig.submit(job, "b")
        assert rig.run().loads == loads


def test_under_steady_overload_the_batch_stays_full_and_most_refusals_can_be_repeated():
    rig, pick, refusals, running = Rig(max_batch=8, max_queue=64), random.Random(0), [], []
    for _ in range(900):
        rig.run_until(rig.clock.now + pick.expovariate(45))
        try:
            rig.submit(Job([[1] * 2], 30, deadline_s=1.5))
        except Refused as refused:
            refusals.append(refused.refusal)
        running.append(rig.engine.occupancy()[0])
    assert sum(running[100:]) / len(running[100:]) > 7.7
    assert sum(bool(each.outlook) for each in refusals) > 0.9 * len(refusals) > 200
