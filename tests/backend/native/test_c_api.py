import sys

import pytest

from gpt2run.backend.native import c_api
from tests.support.models import write_run
from tests.support.reference import run_python
from tests.support.server import Server, has_python_tensorflow


def test_the_sessions_options_are_what_tensorflow_reads():
    from tensorflow.core.protobuf.config_pb2 import ConfigProto, OptimizerOptions

    expected = ConfigProto(
        device_count={"GPU": 0}, intra_op_parallelism_threads=200, inter_op_parallelism_threads=-1
    )
    expected.graph_options.rewrite_options.disable_meta_optimizer = True
    expected.graph_options.optimizer_options.opt_level = OptimizerOptions.L0
    assert ConfigProto.FromString(c_api.session_config(200)) == expected


def test_an_error_of_tensorflows_is_raised_with_its_message():
    with pytest.raises(c_api.TensorFlowError, match="NoSuchOp"):
        c_api.Graph().add("NoSuchOp")


@pytest.mark.slow
def test_no_process_that_serves_int8_imports_tensorflow_even_to_convert(tmp_path):
    with Server(model=write_run(tmp_path / "run1")) as server:
        assert server.post("/v1/completions", json={"logprobs": 1}).ok
        assert "Converting" in server.log
        assert len(server.processes()) == 3
        assert not any(map(has_python_tensorflow, server.processes()))


def test_the_runner_imports_nothing_that_a_first_request_can_do_without():
    script = "import sys, gpt2run.runner.process; print(*sys.modules)"
    imported = set(run_python(sys.executable, script).split())
    assert not imported & {"numpy", "pydantic", "ml_dtypes", "limits", "huggingface_hub", "flask"}


@pytest.mark.slow
@pytest.mark.parametrize("order", [("int8", "float32"), ("float32", "int8")], ids="-".join)
def test_an_int8_and_a_float32_model_share_a_server(order, tiny_bundles, tiny_server):
    models = ",".join(f"{precision}={tiny_bundles[precision]}" for precision in order)
    fields = {"length": 8, "temperature": 0}
    with Server(model=models) as server:
        texts = [server.generate(**fields, model=name)["text"] for name in order * 2]
        assert has_python_tensorflow(server.runner)
    assert texts == [tiny_server.generate(**fields)["text"]] * 4
