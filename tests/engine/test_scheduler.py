"""Fairness, on a fake clock."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2run.engine.admission.places import MOST_IN_ALL
from gpt2run.engine.types import Job, Refused, kv_blocks
from tests.support.fakes import Rig, sums

GREEDY = {
    "every place": [Job([[1]], 100, samples=80)],
    "every slot": [Job([[1]], 100, samples=16)],
    "long prompts": [Job([[n] * 1000 for n in range(4)], 1)],
    "the whole KV cache": [Job([[1]], 1000, samples=4)],
    "many requests": [Job([[n]], 100, client="greedy") for n in range(80)],
    "many prompts": [Job([[n] * 200], 1, client="greedy") for n in range(16)],
}


@pytest.mark.parametrize("jobs", GREEDY.values(), ids=GREEDY)
def test_a_small_request_starts_within_a_few_steps_and_spoils_nothing(jobs):
    rig = Rig(max_batch=16, max_queue=64, kv_budget_bytes=64)
    greedy = [rig.submit(job) for job in jobs]
    rig.step(5)
    small = rig.submit(Job([[7] * 6], 8))
    rig.step(2 + 7)
    assert rig.tokens(small) == sums([7] * 6, 8)
    rig.run()
    for group in greedy:
        for index in range(group.job.size):
            prompt = group.job.prompts[index // group.job.samples]
            assert rig.tokens(group, index) == sums(prompt, group.job.max_tokens)


def test_clients_end_up_with_equal_shares():
    rig = Rig(max_batch=6, max_queue=99)
    for client, requests in (("a", 12), ("b", 1), ("c", 3)):
        for _ in range(requests):
            rig.submit(Job([[1]], 500, samples=12 // requests, client=client))
        rig.step(2)
    assert sorted(each.group.client for each in rig.engine.scheduler.running) == [*"aabbcc"]


arrivals = st.tuples(
    st.sampled_from("xyz"),
    st.integers(1, 150),
    st.integers(0, 70),
    st.integers(1, 6),
    st.none() | st.floats(0.1, 5),
    st.integers(0, 20),
    st.booleans(),
)


@settings(max_examples=60)
@given(st.lists(arrivals, max_size=25), st.integers(4, 12))
def test_budgets_hold_and_every_admitted_sequence_has_one_outcome(script, budget):
    def step():
        rig.step()
        running, waiting = rig.engine.occupancy()
        assert running <= 4 and running + waiting <= MOST_IN_ALL * 8
        assert sum(kv_blocks(len(cache)) for cache in rig.backend.caches.values()) <= budget

    rig, admitted = Rig(max_batch=4, max_queue=4, kv_budget_bytes=budget), []
    for number, (client, prompt, length, samples, deadline_s, steps, leaves) in enumerate(script):
        job = Job(
            [[number % 3] * prompt], length, samples=samples, deadline_s=deadline_s, client=client
        )
        with contextlib.suppress(Refused):
            admitted.append(rig.submit(job))
        for _ in range(steps):
            step()
        if leaves and admitted:
            rig.engine.cancel(admitted.pop())
    for _ in range(30_000):
        if rig.engine.idle:
            break
        step()
    for group in admitted:
        whole = sums(group.job.prompts[0], group.job.max_tokens)
        for index in range(group.job.size):
            tokens, reason = rig.tokens(group, index), rig.finish(group, index)
            assert tokens == (whole if reason == "length" else whole[: len(tokens)])
    assert rig.engine.scheduler.kv.reserved_bytes == 0


@settings(max_examples=20)
@given(st.randoms(use_true_random=False), st.integers(1, 200), st.integers(1, 5))
def test_nothing_starves_under_an_endless_stream_of_newcomers(generator, prompt, samples):
    rig = Rig(max_batch=4, max_queue=4, kv_budget_bytes=8)
    large = rig.submit(Job([[1] * prompt], 50, samples=samples))
    for number in range(2500):
        with contextlib.suppress(Refused):
            rig.submit(Job([[2] * generator.randint(1, 9)], 3, client=str(number)))
        rig.step()
        if not large.unfinished:
            return
    pytest.fail("it starved")
