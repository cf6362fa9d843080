"""The prefix cache, on a fake clock. `SumBackend` gives other tokens if a cache is mixed up."""

from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2run.engine.types import Job, kv_blocks
from tests.support.fakes import Rig, sums

PROMPT = list(range(200))


def fed(rig, job, model="a"):
    """The tokens that the backend computed for it."""
    for backend in rig.backends.values():
        backend.steps.clear()
    group = rig.submit(job, model)
    assert rig.run().tokens(group, job.size - 1) == sums(job.prompts[-1], job.max_tokens)
    return sum(len(span.token_ids) for step in rig.backends[model].steps for span in step)


def cached_rig(**options):
    return Rig(features=["prefix_cache"], **options)


def test_a_repeat_a_next_turn_and_samples_read_their_prompt_once():
    rig = cached_rig()
    assert fed(rig, Job([PROMPT], 5, samples=4)) == 204 + 3 * 5
    assert fed(rig, Job([PROMPT], 5)) == 5
    assert fed(rig, Job([[*PROMPT, *sums(PROMPT, 5), 1, 2]], 1)) == 3
    assert fed(rig, Job([PROMPT], 0, top_logprobs=0, score_prompt=True)) == 200


def test_only_a_templates_start_is_shared_between_clients_and_nothing_between_models():
    rig = cached_rig()
    fed(rig, Job([PROMPT], 1, client="ada"))
    assert fed(rig, Job([PROMPT], 1, client="bob")) == 200
    assert fed(rig, Job([PROMPT], 1, client="eve", shared_tokens=50)) == 150
    assert fed(rig, Job([PROMPT], 1, client="ada"), "b") == 200
    assert fed(rig, Job([PROMPT], 1, client="ada")) == 1


def test_it_gives_way_to_running_work():
    rig = cached_rig(kv_budget_bytes=4)
    fed(rig, Job([PROMPT], 1))
    fed(rig, Job([[5]], 250))
    assert fed(rig, Job([PROMPT], 1)) == 200


def test_a_paused_sequence_goes_on_where_it_was():
    rig = cached_rig()
    rig.submit(Job([[1]], 100, samples=4))
    rig.step(50)
    rig.backend.steps.clear()
    rig.submit(Job([[2]], 5))
    rig.run()
    assert sum(len(span.token_ids) for step in rig.backend.steps for span in step) == 4 * 50 + 5


def test_samples_are_forecast_to_share_their_prompt_and_a_repeat_to_miss():
    rig = cached_rig()
    one = rig.submit(Job([PROMPT], 1)).alone_s
    assert 0.8 * one < rig.run().submit(Job([PROMPT], 1, samples=4)).alone_s < 1.3 * one


arrivals = st.tuples(
    st.sampled_from("ab"),
    st.sampled_from("xy"),
    st.lists(st.sampled_from([(1,) * 9, (2,) * 40, (3,) * 70, (4,)]), min_size=1, max_size=3),
    st.integers(0, 40),
    st.integers(1, 5),
    st.integers(0, 30),
    st.booleans(),
)


@settings(max_examples=150)
@given(st.lists(arrivals, max_size=14), st.integers(4, 14))
def test_any_mix_gives_the_uncached_tokens_within_the_budget(script, budget):
    def step():
        rig.step()
        caches = [cache for backend in rig.backends.values() for cache in backend.caches.values()]
        assert sum(kv_blocks(len(cache)) for cache in caches) <= budget

    features, groups = ["prefix_cache", "speculation"], []
    rig = Rig(max_queue=99, kv_budget_bytes=budget, load_s=0, features=features)
    for model, client, parts, length, samples, steps, leaves in script:
        job = Job([list(sum(parts, ()))], length, samples=samples, client=client, shared_tokens=20)
        groups.append(rig.submit(job, model))
        for _ in range(steps):
            step()
        if leaves:
            rig.engine.cancel(groups.pop())
    while not rig.engine.idle:
        step()
    for group in groups:
        for index in range(group.job.size):
            assert rig.tokens(group, index) == sums(group.job.prompts[0], group.job.max_tokens)
