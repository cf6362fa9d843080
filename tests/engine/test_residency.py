"""Many models under a weights budget, on a fake clock. Each model's size is 1 unless given."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2run.engine.types import Job, Refused
from tests.support.fakes import Rig, card_of, sums


def rig_for(models, **more):
    return Rig(weights_budget_bytes=models, **{"max_queue": 200} | more)


@given(
    st.lists(
        st.tuples(st.sampled_from("abcde"), st.integers(1, 20), st.integers(0, 40), st.booleans()),
        max_size=15,
    )
)
def test_every_job_ends_rightly_within_the_budget_and_the_batch(script):
    sizes, rig, kept = {"a": 1, "b": 1, "c": 1, "d": 2, "e": 3}, rig_for(3, load_s=0.1), []
    scheduler = rig.engine.scheduler
    for number, (model, length, steps, leaves) in enumerate(script):
        group = rig.submit(Job([[number]], length, samples=2), model, sizes[model])
        for _ in range(steps):
            rig.step()
            loading = scheduler.residency.loading
            assert (
                sum(scheduler.residency.resident.values()) + (loading.size_bytes if loading else 0)
                <= 3
            )
            assert {s.group.model.name for s in scheduler.running} <= set(
                scheduler.residency.resident
            )
            assert (
                sum(len(rig.backends[m].caches) for m in scheduler.residency.resident if m != "a")
                <= 4
            )
        rig.engine.cancel(group) if leaves else kept.append(group)
    rig.run()
    for group in kept:
        assert rig.tokens(group, 1) == sums(group.job.prompts[0], group.job.max_tokens)


def test_the_least_recently_used_idle_model_goes():
    rig = rig_for(2)
    for model in "bacb":
        rig.submit(Job([[1]], 1), model)
        rig.run()
    assert rig.loads == [("b", []), ("c", ["b"]), ("b", ["a"])]


def test_requests_share_one_load_which_stalls_no_stream():
    rig = rig_for(2)
    stream = rig.submit(Job([[1]], 40))
    waiting = [rig.submit(Job([[1]], 1), "b") for _ in range(3)]
    started_at = rig.clock.now
    rig.run()
    assert rig.loads == [("b", [])]
    assert rig.finished_at[stream] == pytest.approx(started_at + 40 * 0.011)
    assert len({rig.finished_at[group] for group in waiting}) == 1


def test_a_model_that_is_never_idle_cannot_starve_another():
    rig = rig_for(1)
    rig.submit(Job([[1]], 30))
    other = rig.submit(Job([[1]], 1), "b")
    for _ in range(10):
        rig.submit(Job([[1]], 30))
        rig.step(10)
    assert other in rig.finished_at


def test_each_model_gets_one_step_a_round_however_many_sequences_it_has():
    rig = rig_for(2, load_s=0)
    rig.submit(Job([[1]], 99, samples=3))
    rig.submit(Job([[1]], 99), "b")
    rig.step(3)
    before = [len(rig.backends[name].steps) for name in "ab"]
    rig.step(20)
    assert [len(rig.backends[name].steps) for name in "ab"] == [count + 20 for count in before]


def test_admission_counts_the_load_and_the_other_models_work():
    rig, job = rig_for(2, load_s=0.5), Job([[1]], 50, deadline_s=0.9)
    with pytest.raises(Refused, match="must be loaded first"):
        rig.submit(job, "b")
    rig.submit(Job([[1]], 1), "b")
    rig.run().submit(job, "b")
    rig.run().submit(Job([[1]], 500))
    with pytest.raises(Refused, match="miss its deadline"):
        rig.submit(job, "b")


def test_a_failed_load_drops_only_its_own_jobs():
    rig = rig_for(2, load_s=99)
    good, bad = rig.submit(Job([[1]], 5)), rig.submit(Job([[1]], 5), "b")
    rig.step()
    assert rig.engine.load_failed(card_of(rig.backend, "b")) == [bad]
    assert rig.run().finish(good) == "length"
