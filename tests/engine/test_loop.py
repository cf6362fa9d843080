import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2run.engine.admission.costs import SHORTER_CHUNK
from gpt2run.engine.types import PREFILL_CHUNK, Job, Refused, Shown, Verdict
from gpt2run.sampling import Sampling
from tests.support.fakes import Rig, SumBackend, card_of, sums

prompts = st.lists(st.integers(0, 900), min_size=1, max_size=30)
jobs = st.builds(
    Job,
    prompts=st.lists(prompts, min_size=1, max_size=2),
    max_tokens=st.integers(0, 12),
    samples=st.integers(1, 3),
    stream=st.booleans(),
)


def refusal(rig, job):
    with pytest.raises(Refused) as caught:
        rig.submit(job)
    return caught.value.refusal


@given(st.lists(st.tuples(jobs, st.integers(0, 5), st.booleans()), max_size=12))
def test_any_mix_of_arrivals_and_cancellations_gives_each_job_its_own_tokens(script):
    rig, kept = Rig(max_batch=3, max_queue=100), []
    for job, steps, leaves in script:
        group = rig.submit(job)
        rig.step(steps)
        if leaves:
            rig.engine.cancel(group)
        else:
            kept.append(group)
    rig.run()
    for group in kept:
        for index in range(group.job.size):
            prompt = group.job.prompts[index // group.job.samples]
            assert rig.tokens(group, index) == sums(prompt, group.job.max_tokens)
            assert rig.finish(group, index) == "length"
    assert all(span.slot < 3 for step in rig.backend.steps for span in step)


def test_a_request_joins_the_running_batch_at_the_next_step():
    rig = Rig()
    rig.submit(Job([[1]], 50))
    rig.step(3)
    rig.submit(Job([[2]], 2))
    rig.step(3)
    assert [len(step) for step in rig.backend.steps[-6:]] == [1, 1, 1, 2, 2, 1]


def test_long_prompts_are_fed_in_chunks_while_others_keep_generating():
    rig = Rig()
    rig.submit(Job([[1]], 50))
    rig.step()
    rig.submit(Job([[2] * 20, [3] * 6], 1))
    rig.step(4)
    sizes = [[len(span.token_ids) for span in step] for step in rig.backend.steps[-4:]]
    assert sizes == [[1, 8], [1, 8], [1, 4, 4], [1, 2]]


def first_chunk(beside_a_stream, job):
    backend = SumBackend()
    backend.prefill_chunk = PREFILL_CHUNK
    rig = Rig(backend, max_batch=16)
    if beside_a_stream:
        rig.submit(Job([[1]], 50))
        rig.step()
    rig.submit(job)
    rig.step()
    return sum(len(span.token_ids) for span in backend.steps[-1]) - beside_a_stream


def test_a_chunk_is_whole_alone_and_beside_a_stream_it_grows_with_short_prompts():
    prompts = [[number] * 300 for number in range(15)]
    assert first_chunk(False, Job(prompts[:1], 1)) == PREFILL_CHUNK
    assert first_chunk(False, Job(prompts[:2], 1)) == SHORTER_CHUNK
    # Two steps of 10 ms and 1 ms for each other sequence, at 1.225 ms for each token, in fours.
    assert first_chunk(True, Job(prompts[:1], 1)) == 16
    assert first_chunk(True, Job(prompts, 1)) == 16
    assert first_chunk(True, Job([prompt[:12] for prompt in prompts], 1)) == 40


def test_a_scored_prompt_is_read_in_smaller_chunks_since_each_token_keeps_its_logits():
    assert first_chunk(False, Job([[1] * 300], 0, score_prompt=True)) == SHORTER_CHUNK


def test_the_gate_counts_sequences_and_opens_again_when_one_leaves():
    rig = Rig(max_batch=2, max_queue=3)
    first, *_ = [rig.submit(Job([[1]], 50)) for _ in range(4)]
    rig.step()
    assert rig.engine.occupancy() == (2, 2)
    refused = refusal(rig, Job([[1]], 5, samples=2))
    assert (refused.code, refused.outlook) == ("overloaded", None)
    rig.submit(Job([[1]], 5))
    assert refusal(rig, Job([[1]], 5)).outlook.deadline_s is None
    assert refusal(rig, Job([[1]], 5)).retry_after_s > 0
    rig.engine.cancel(first)
    rig.submit(Job([[1]], 5))
    rig.step()
    assert rig.engine.occupancy() == (2, 3)


@pytest.mark.parametrize(
    "job",
    [
        Job([], 1),
        Job([[]], 1),
        Job([[1000]], 1),
        Job([[-1]], 1),
        Job([[1]], 2048),
        Job([[1]], 1, samples=13),
        Job([[1]], 1, Sampling(logit_bias={1000: 1.0})),
    ],
)
def test_a_job_that_could_break_a_step_or_never_fit_is_refused_for_good(job):
    refused = refusal(Rig(), job)
    assert (refused.code, refused.retry_after_s) == ("invalid_request", None)


def test_a_job_cancelled_during_a_step_is_not_reported_and_its_slot_is_reused():
    class Interrupted(SumBackend):
        def step(self, spans):
            for group in leaving:
                rig.engine.cancel(group)
            return super().step(spans)

    leaving = []
    rig = Rig(Interrupted(), max_batch=1)
    leaving.append(rig.submit(Job([[1]], 1)))
    assert rig.complete(Job([[2]], 3)) == sums([2], 3)
    assert not rig.updates[leaving[0], 0]


def test_a_job_of_many_samples_shares_the_slots_with_a_later_one():
    rig = Rig(max_batch=4, max_queue=100)
    many = rig.submit(Job([[1]], 10, samples=60))
    rig.step(2)
    small = rig.submit(Job([[1]], 10))
    rig.step(21)
    assert small in rig.finished_at
    assert rig.run().finished_at[many] > 5 * 21 * rig.backend.step_s


def test_a_long_job_is_not_overtaken_by_a_stream_of_short_ones():
    rig = Rig(max_batch=1, max_queue=100)
    rig.submit(Job([[1]], 2))
    long = rig.submit(Job([[1] * 20], 30))
    for _ in range(36):
        rig.submit(Job([[1]], 1))
        rig.step()
    assert rig.finish(long) == "length"


def test_tokens_are_reported_at_once_then_in_groups_and_only_if_asked():
    rig = Rig(SumBackend(step_s=0.009, row_s=0))
    streamed, whole = rig.submit(Job([[1]], 16, stream=True)), rig.submit(Job([[1]], 16))
    rig.run()
    assert [len(update.token_ids) for update in rig.updates[streamed, 0]] == [1, 5, 5, 5]
    assert len(rig.updates[whole, 0]) == 1


def test_the_end_token_stops_only_a_job_that_asks():
    backend = SumBackend()
    backend.end_id = 4
    rig = Rig(backend)
    assert rig.complete(Job([[1]], 5, stop_at_end_token=True)) == [1, 2, 4]
    assert rig.complete(Job([[1]], 5)) == [1, 2, 4, 8, 16]


def test_a_drain_ends_running_and_waiting_jobs_with_what_they_have():
    rig = Rig(max_batch=1)
    running, waiting = rig.submit(Job([[1]], 50)), rig.submit(Job([[1]], 50))
    rig.step(3)
    rig.engine.gate.closed = True
    assert refusal(rig, Job([[1]], 1)).code == "shutting_down"
    rig.engine.end_all("shutdown")
    rig.run()
    assert (rig.tokens(running), rig.tokens(waiting)) == (sums([1], 3), [])
    assert rig.finish(running) == rig.finish(waiting) == "shutdown"


def test_any_of_a_models_end_tokens_stops_it():
    rig = Rig()
    card = card_of(rig.backend, more_end_ids=(8, 4))
    group = rig.engine.submit(Job([[1]], 9, stop_at_end_token=True), card)
    assert rig.run().tokens(group) == [1, 2, 4]


@given(st.integers(1, 20), st.integers(0, 10), st.integers(1, 90), st.booleans())
def test_a_context_shift_keeps_the_pinned_start_and_is_forecast(prompt, pinned, length, cached):
    backend = SumBackend()
    backend.n_ctx, pinned = 20, min(pinned, prompt)
    rig = Rig(backend, features=["prefix_cache", "speculation"] * cached)
    context, expected, started_at = list(range(1, prompt + 1)), [], rig.clock.now
    group = rig.submit(Job([context.copy()], length, context_shift=True, keep_tokens=pinned))
    for _ in range(length):
        if len(context) > 20:
            context = context[:pinned] + context[-((20 - pinned) // 2) :]
        context.append(sum(context) % 997)
        expected.append(context[-1])
    assert rig.run().tokens(group) == expected
    assert cached or group.alone_s == pytest.approx(rig.clock.now - started_at, rel=0.05)


class SlowGuide:
    """Each mask takes 5 ms, which is five times what the model takes for a row."""

    steers, watches, certain = True, True, 0

    def __init__(self, rig):
        self.rig = rig

    def mask(self):
        assert not self.rig.engine._lock.locked()
        self.rig.clock.now += 0.005

    def accept(self, token_id, ending):
        assert not self.rig.engine._lock.locked()
        self.certain += 1
        return Verdict(self.certain, ending)

    def show(self, start, scores):
        return Shown()


def test_costly_rules_run_outside_the_lock_and_slow_only_their_own_request():
    seconds = []
    for is_costly in (False, True):
        rig = Rig(max_batch=16)
        guides = (lambda _, rig=rig: SlowGuide(rig)) if is_costly else None
        large = rig.engine.submit(Job([[1]], 30, samples=15), rig.card, guides)
        rig.step(2)
        small = rig.submit(Job([[2]], 8))
        seconds.append(rig.run().finished_at[small] - small.arrived_at)
        assert [rig.tokens(large, index) for index in range(15)] == [sums([1], 30)] * 15
    assert seconds[1] < seconds[0]
