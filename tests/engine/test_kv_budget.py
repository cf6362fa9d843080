"""The KV cache's budget, on a fake clock. Each block of 64 tokens counts for 1."""

from hypothesis import given
from hypothesis import strategies as st

from gpt2run.engine.types import Job, kv_blocks
from tests.support.fakes import Rig, sums


@given(
    st.lists(
        st.tuples(
            st.sampled_from("ab"), st.integers(1, 200), st.integers(0, 120), st.integers(0, 60)
        ),
        max_size=12,
    )
)
def test_what_is_written_never_passes_the_budget_and_every_job_ends_rightly(script):
    def step():
        rig.step()
        caches = [cache for backend in rig.backends.values() for cache in backend.caches.values()]
        assert sum(kv_blocks(len(cache)) for cache in caches) <= 5

    rig, groups = Rig(max_queue=99, kv_budget_bytes=5, load_s=0), []
    for number, (model, prompt, length, steps) in enumerate(script):
        groups.append(rig.submit(Job([[number] * prompt], length), model))
        for _ in range(steps):
            step()
    while rig.engine.occupancy() != (0, 0):
        step()
    for group in groups:
        assert rig.tokens(group) == sums(group.job.prompts[0], group.job.max_tokens)
    assert rig.engine.scheduler.kv.reserved_bytes == 0


def test_short_requests_share_the_room_of_one_long_one():
    for length, running in ((63, 4), (64, 2), (255, 1)):
        rig = Rig(kv_budget_bytes=4)
        rig.submit(Job([[1]], length, samples=4))
        rig.step()
        assert rig.engine.occupancy() == (running, 4 - running)


def test_a_long_request_is_not_kept_out_by_short_ones_that_would_fit():
    rig = Rig(max_queue=999, kv_budget_bytes=4)
    rig.submit(Job([[1]], 20))
    long = rig.submit(Job([[1]], 250))
    for _ in range(28):
        rig.submit(Job([[1]], 20))
        rig.step(10)
    assert rig.finish(long) == "length"
