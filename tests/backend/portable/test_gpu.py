"""What a card needs of TensorFlow, held on a CPU with a made-up card."""

import json
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpt2run.models.memory import gpu_limit
from tests.support.reference import run_python

MIB = 2**20
SCRIPT = """
import json, sys
from tensorflow.python.eager import context
from gpt2run.host import nvidia
from gpt2run.host.tensorflow_import import tf
from tests.support.backends import fetched

seen = {}
def configure(card, devices):
    seen.update(limit=devices[0].memory_limit, started=context.context()._initialized)
def open_session(graph, config):
    [device] = config.gpu_options.experimental.virtual_devices
    seen.update(
        session_limit=device.memory_limit_mb[0], own_threads=config.use_per_session_threads,
        started_by_then=context.context()._initialized,
        tf32=tf.config.experimental.tensor_float_32_execution_enabled(),
    )
    sys.exit(print(json.dumps(seen | {"budget": catalogue.device.gpu_budget().limit >> 20})))

nvidia.cards = lambda: [nvidia.NvidiaCard("made up", 24 << 30, (8, 9))]
nvidia.has_runtime = lambda: True
tf.config.list_physical_devices = lambda kind: ["card"]
tf.config.set_visible_devices = lambda *_: None
tf.config.set_logical_device_configuration = configure
tf.compat.v1.Session = open_session
catalogue = fetched(model=sys.argv[1], device="gpu", gpu_memory="5GiB")
catalogue.open(catalogue.default)
"""


@pytest.mark.slow
def test_the_device_is_configured_before_anything_is_traced(tiny_bundles):
    seen = json.loads(run_python(sys.executable, SCRIPT, tiny_bundles["float32"]))
    assert (seen["started"], seen["started_by_then"]) == (False, True)
    assert seen["limit"] == seen["session_limit"] == seen["budget"] == 5120
    assert (seen["own_threads"], seen["tf32"]) == (True, False)


def test_the_limit_is_never_more_than_tensorflow_could_take():
    """A 1g.5gb slice has 4,864 MiB, of which TensorFlow's logs show 3,026 when it is not capped."""
    assert 3000 * MIB < gpu_limit(4864 * MIB) == gpu_limit(4864 * MIB, 2**40) <= 3026 * MIB


@pytest.mark.slow
@settings(max_examples=30)
@given(st.integers(0, 99), st.sampled_from([1, 40, 64, 300, 5003]), st.booleans())
def test_the_largest_logits_are_found_from_their_blocks(seed, count, ties):
    from gpt2run.backend.portable.sampling import _largest

    logits = np.random.default_rng(seed).standard_normal((3, 5003), np.float32)
    logits = logits.round(1) if ties else logits
    assert np.array_equal(_largest(logits, count), -np.sort(-logits)[:, :count])
