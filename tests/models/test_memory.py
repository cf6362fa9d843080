import pytest

from gpt2run.errors import UserError
from gpt2run.host import machine
from gpt2run.models.memory import MemoryBudget, context_bytes
from gpt2run.runner.load import load
from gpt2run.settings import load_settings
from tests.support.models import tiny_shape

MIB = 2**20


def test_a_full_window_costs_what_gpt2s_sizes_say():
    shape = tiny_shape(n_embd=768, n_head=12, n_layer=12, n_ctx=1024)
    assert (context_bytes(shape, "float32"), context_bytes(shape, "int8")) == (72 * MIB, 36 * MIB)


def test_the_default_batch_is_16_or_what_fits():
    assert [MemoryBudget(limit, 100).max_batch(50, 10, None) for limit in (999, 309, 160)] == [
        16,
        15,
        1,
    ]


def test_what_cannot_fit_is_refused_with_both_figures_and_the_fix():
    room = MemoryBudget(1000 * 10**6, 800 * 10**6)
    with pytest.raises(UserError, match=r"needs 1.26 GB.* is 1.00 GB: lower --max-batch to 2,"):
        room.max_batch(100 * 10**6, 40 * 10**6, 9)
    with pytest.raises(UserError, match="raise the limit"):
        room.max_batch(190 * 10**6, 40 * 10**6, None)


def test_the_real_model_under_cloud_runs_limits(real_model, monkeypatch):
    settings = load_settings(model=str(real_model))
    load(settings).take_first().close()  # converts it
    monkeypatch.setattr(machine, "memory_limit", lambda: 1024 * MIB)
    assert 1 <= load(settings).max_batch <= 4
    monkeypatch.setattr(machine, "memory_limit", lambda: 512 * MIB)
    with pytest.raises(UserError, match="the memory limit is 537 MB"):
        load(settings)
