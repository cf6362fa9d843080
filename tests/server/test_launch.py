"""Every way of starting the server, and of failing to."""

import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.models import write_run
from tests.support.server import GPT2RUN, GUNICORN, Server, gpt2run, wait_until

COMMANDS = {
    "app.py": ([sys.executable, "app.py"], 1),
    "serve": ([*GPT2RUN, "serve", "--workers", "2"], 2),
    "gevent": ([*GUNICORN, "app:app"], 1),
    "gevent preloaded": ([*GUNICORN, "--preload", "--workers=4", "app:app"], 4),
    "threads": ([*GUNICORN, "--threads", "2", "app:app"], 1),
    "gthread preloaded": ([*GUNICORN, "--preload", "-k", "gthread", "-w", "2", "app:app"], 2),
}

pytestmark = pytest.mark.slow


def has_tensorflow(process):
    return any("libtensorflow" in mapping.path for mapping in process.memory_maps())


@pytest.mark.parametrize("name", COMMANDS)
def test_all_workers_share_one_model_and_one_gate(name, slow_model):
    command, workers = COMMANDS[name]
    with Server(command, model=slow_model, max_batch=3, max_queue=2) as server:
        wait_until(lambda: len(server.workers) == workers)
        assert [p.pid for p in server.processes() if has_tensorflow(p)] == [server.runner.pid]
        with ThreadPoolExecutor(5) as pool:
            texts = set(pool.map(lambda _: server.generate(length=9, seed=1)["text"], range(5)))
        assert len(texts) == 1

        clients = [server.begin("length=65000") for _ in range(5)]
        wait_until(lambda: server.occupancy() == (3, 2))
        for refused in [server.get("/?length=1") for _ in range(2 * workers)]:
            assert refused.status_code == 429
            assert int(refused.headers["Retry-After"]) >= 1
        if "thread" in name:
            assert max(worker.num_threads() for worker in server.workers) > 2
        for client in clients:
            client.close()
        wait_until(lambda: server.occupancy() == (0, 0), 20)

        runner = server.runner
        server.process.send_signal(signal.SIGHUP)
        assert server.generate(length=9, seed=1)["text"] in texts
        assert server.runner == runner
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert not server.processes()
        assert "Traceback" not in server.log, server.log


def test_the_port_opens_only_once_the_dropped_in_model_is_warm(tmp_path):
    def accepts():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port)) == 0

    write_run(tmp_path / "model" / "checkpoint" / "run1")
    with Server(cwd=tmp_path, wait=False) as server:
        wait_until(accepts, 300)
        assert "Loaded run1 (model-10)" in server.log


def test_a_cache_that_cannot_be_written_is_no_obstacle(tiny_model):
    with Server(model=tiny_model, cache_dir="/dev/null/cache", precision="float32") as server:
        assert server.generate(length=3)["usage"]["completion_tokens"] == 3


@pytest.mark.parametrize(
    ("command", "settings", "message"),
    [
        ([*GUNICORN, "-k", "sync", "app:app"], {}, "sync workers are not supported"),
        ([*GUNICORN, "-k", "gevent_pywsgi", "app:app"], {}, "workers are not supported"),
        ([*GPT2RUN, "serve", "--model", "~models/run1"], {"cache_dir": "~no"}, "no file or folder"),
        ([*GUNICORN, "app:app"], {"max_batch": "many"}, "GPT2RUN_MAX_BATCH"),
        ([*GPT2RUN, "serve", "--model", "./nowhere"], {}, "no file or folder"),
        ([*GPT2RUN, "serve", "--precision", "int4"], {}, "'int8'"),
    ],
)
def test_a_mistake_ends_with_a_message_and_no_traceback(command, settings, message):
    with Server(command, wait=False, **settings) as server:
        assert server.process.wait(120) == 1
        assert message in server.log
        assert "Traceback" not in server.log


def test_a_port_in_use_is_reported_before_loading(tiny_server):
    done = gpt2run("serve", "--port", tiny_server.port, "--model", "./nowhere")
    assert "Address already in use. Choose another --port" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_during_loading_leaves_no_process(number, tiny_model):
    with Server(model=tiny_model, wait=False) as server:
        wait_until(lambda: any(map(has_tensorflow, server.processes())))
        server.process.send_signal(number)
        wait_until(lambda: not server.processes())
        assert "Traceback" not in server.log, server.log


def test_ctrl_c_during_the_first_imports_shows_no_traceback(tmp_path):
    (tmp_path / "click.py").write_text("raise KeyboardInterrupt")
    done = subprocess.run([*GPT2RUN, "serve"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "Aborted!\n")


def test_the_terminal_gives_what_the_route_does(tiny_server, tiny_model):
    done = gpt2run("generate", "-", "--model", tiny_model, "--seed", 4, "--length", 3, input="é\n")
    assert done.stdout == tiny_server.generate(prefix="é", seed=4, length=3)["text"] + "\n"


def test_a_runner_that_is_killed_while_loading_is_blamed_on_memory(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import signal\nfrom gpt2run.runner.catalogue import Catalogue\n"
        "Catalogue.fetch = lambda *_: signal.raise_signal(signal.SIGKILL)\n"
    )
    done = gpt2run("generate", env={"PYTHONPATH": str(tmp_path)})
    assert (done.returncode, "for want of memory" in done.stderr) == (1, True)


def test_the_terminal_reports_a_wrong_field_and_a_dropped_prefix(tiny_model):
    assert "Error: length:" in gpt2run("generate", "--length", "x").stderr
    done = gpt2run("generate", "z" * 200, "--model", tiny_model, "--length", 7)
    assert "The model saw all but the first 80 tokens." in done.stderr
