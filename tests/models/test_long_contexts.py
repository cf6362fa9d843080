"""A long context costs only what is used."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2run.cloud.plan.sizes import SIZES
from gpt2run.cloud.service.presets import sized_for
from gpt2run.engine.types import USUAL_REPLY, Job, kv_blocks
from gpt2run.errors import UserError
from gpt2run.models.memory import (
    MemoryBudget,
    context_bytes,
    kv_block_bytes,
    limit_needed,
    resident_bytes,
)
from tests.support.backends import backend_for, fetched
from tests.support.fakes import Rig, sums
from tests.support.llamas import SHAPES, llama_shape, write_llama
from tests.support.models import write_json
from tests.support.server import Server

SMOL, LLAMA = SHAPES["SmolLM2-135M"], SHAPES["Llama-3.2-1B"]

pytestmark = pytest.mark.slow


@given(st.sampled_from(["int8", "float32"]), st.integers(1200, 40_000), st.booleans())
def test_the_context_is_what_memory_holds(precision, mib, is_alone):
    budget = MemoryBudget.on_host(mib * 2**20, precision=precision)
    try:
        plan = budget.plan(SMOL, precision, is_alone=is_alone)
    except UserError:
        assert budget.contexts(SMOL, precision) < 1
        return
    size, _, n_ctx = plan.charges(SMOL, precision)
    assert 2048 <= n_ctx <= 8192 and size + plan.kv_bytes <= budget.free
    held = plan.kv_bytes or (size - resident_bytes(SMOL, precision)) // plan.max_batch
    assert context_bytes(SMOL, precision, n_ctx) <= held
    assert n_ctx == 8192 or not (is_alone and mib > 9000)


def test_a_small_instance_serves_a_shorter_context_unless_one_is_insisted_on():
    budget = MemoryBudget.on_host(512 * 2**20)
    assert 4096 < budget.plan(SMOL, "int8").charges(SMOL, "int8").n_ctx < 8192
    assert budget.plan(SMOL, "int8", context_length=100).charges(SMOL, "int8").n_ctx == 100
    with pytest.raises(UserError, match=r"one request of 8192 tokens .* lower --context-length"):
        budget.plan(SMOL, "int8", context_length=9999)


def test_a_models_own_context_does_not_size_an_instance_or_crowd_other_models():
    assert sized_for([(LLAMA, "int8")]).memory_gib == 3
    assert sized_for([(LLAMA, "int8")], context_length=8192).memory_gib == 5
    plan = MemoryBudget.on_host(2**30).plan(SIZES["124M"], "int8", is_alone=False)
    size, block, n_ctx = plan.charges(SMOL, "int8")
    assert n_ctx == 8192 and size < plan.weights_bytes
    real_bytes = plan.kv_bytes // block * kv_block_bytes(SMOL)
    assert real_bytes <= plan.kv_bytes + size - resident_bytes(SMOL, "int8")


def test_a_large_vocabulary_gives_up_screening_before_it_is_refused(tmp_path):
    shape = llama_shape(n_tokens=60_000)
    added = {f"[{id}]": id for id in range(1000, shape.n_tokens)}
    write_json(write_llama(tmp_path, shape) / "added_tokens.json", added)
    needed = limit_needed(shape, "int8", 1)
    with backend_for(tmp_path, precision="int8") as backend:
        assert backend.bundle.screen
    with backend_for(tmp_path, precision="int8", memory_limit=needed - 9) as backend:
        assert not backend.bundle.screen and backend.n_ctx == shape.n_ctx
    with pytest.raises(UserError, match="one request of 256 tokens"):
        fetched(model=str(tmp_path), precision="int8", memory_limit=needed - 10**7)


@pytest.mark.parametrize("precision", ["int8", "float32"])
def test_context_length_caps_every_request(tmp_path, precision):
    model = write_llama(tmp_path, llama_shape(n_ctx=131072))
    with Server(model=model, context_length=100, precision=precision) as server:
        assert server.get("/info").json()["max_total_tokens"] == 100
        reply = server.post("/v1/completions", json={"prompt": "x" * 90, "max_tokens": 11})
        assert "at most 100" in reply.text
        assert server.generate(length=300, context_shift=True)["usage"]["completion_tokens"] == 300


def test_an_open_ended_job_is_reserved_and_forecast_as_a_usual_reply():
    rig = Rig()
    usual, endless = rig.submit(Job([[1]], USUAL_REPLY)), Job([[1]], 2000, open_ended=True)
    assert rig.submit(endless).alone_s == usual.alone_s
    rig.step(9)
    assert rig.engine.scheduler.kv.reserved_bytes == 2 * kv_blocks(1 + USUAL_REPLY)


def test_the_default_deadline_lets_an_open_ended_job_run_to_its_end():
    rig = Rig(default_deadline_s=1)
    rig.submit(Job([[1]], 5))
    group = rig.submit(Job([[1]], 2000, open_ended=True))
    assert rig.run().finish(group) == "length"


@given(st.lists(st.tuples(st.integers(1, 60), st.integers(1, 700)), max_size=4), st.booleans())
def test_open_ended_jobs_that_outgrow_the_cache_take_turns_and_lose_nothing(sizes, cached):
    features = ("prefix_cache", "speculation") if cached else ()
    rig = Rig(kv_budget_bytes=12, features=features)
    jobs = [Job([[n] * prompt], new, open_ended=True) for n, (prompt, new) in enumerate(sizes, 1)]
    groups = list(map(rig.submit, jobs))
    while rig.engine.occupancy() != (0, 0):
        rig.step()
        assert sum(kv_blocks(len(cache)) for cache in rig.backend.caches.values()) <= 12
    for job, group in zip(jobs, groups, strict=True):
        assert rig.tokens(group) == sums(job.prompts[0], job.max_tokens)
