import itertools
import shutil
import subprocess

import pytest

from gpt2run.host import machine, nvidia
from gpt2run.server.diagnosis import diagnose
from gpt2run.settings import load_settings
from tests.support.server import gpt2run

# The calls of NVIDIA's driver API that gpt2run makes, answering for one made-up card.
DRIVER = """
#include <string.h>
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int* version) { *version = VERSION; return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char* name, int size, int device) { strncpy(name, NAME, size); return 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int device) { *bytes = 10000000000; return 0; }
int cuDeviceGetAttribute(int* out, int key, int device) { *out = (key == 75) * MAJOR; return 0; }
"""

pytestmark = pytest.mark.slow


def test_a_healthy_machine_passes_and_a_missing_model_fails(tiny_model):
    done = gpt2run("doctor", "--model", tiny_model)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "fits and runs: int8 on the cpu" in done.stdout
    done = gpt2run("doctor", "--model", "./nowhere")
    assert (done.returncode, "failed  Model    there is no file" in done.stdout) == (1, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [("promt = 1", "promt"), ("", "it is empty"), ("pattern = '(a'", "unclosed group")],
)
def test_a_template_that_serve_refuses_fails(text, message, tiny_model, tmp_path):
    (tmp_path / "tiny.toml").write_text(text)
    *_, last = diagnose(load_settings(model=str(tiny_model), template=tmp_path))
    assert (last.verdict, message in last.text) == ("failed", True)


def test_too_little_memory_fails_with_the_fix(monkeypatch):
    monkeypatch.setattr(machine, "memory_limit", lambda: 2**27)
    *_, last = diagnose(load_settings())
    assert (last.topic, last.verdict, "--memory" in last.text) == ("Memory", "failed", True)


@pytest.mark.parametrize(
    ("name", "version", "major", "expected"),
    [
        (None, 0, 0, {"Driver": ("failed", "LD_LIBRARY_PATH")}),
        ("Tesla K80", 11040, 3, {"Driver": ("failed", "up to 11.4"), "GPU": ("failed", "L4")}),
        (
            "NVIDIA A100 MIG 2g.10gb",
            13000,
            8,
            {
                "GPU": ("ok", "a 2g.10gb slice of NVIDIA A100, 10 GB"),
                "CUDA": ("failed", "and-cuda"),
            },
        ),
    ],
)
def test_each_gpu_problem_is_named(
    name, version, major, expected, tiny_model, tmp_path, monkeypatch
):
    library = tmp_path / "driver.so"
    if name:
        defines = [f'-DNAME="{name}"', f"-DVERSION={version}", f"-DMAJOR={major}"]
        command = ["cc", "-shared", "-fPIC", *defines, "-xc", "-", "-o", library]
        subprocess.run(command, input=DRIVER, text=True, check=True)
    monkeypatch.setattr(nvidia, "DRIVER_LIBRARY", str(library))
    monkeypatch.setattr("tensorflow.config.list_physical_devices", lambda kind: [])
    found = {f.topic: f for f in diagnose(load_settings(model=str(tiny_model), device="gpu"))}
    assert found["Model"].verdict == "failed"
    for topic, (verdict, words) in expected.items():
        assert found[topic].verdict == verdict
        assert words in found[topic].text + found[topic].fix


def test_too_many_threads_and_a_missing_compiler_are_notes(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-c++")
    cores, _, kernels = itertools.islice(
        diagnose(load_settings(threads=256, cache_dir=tmp_path)), 3
    )
    assert (cores.verdict, "lower --threads" in cores.fix) == ("note", True)
    assert (kernels.verdict, "install g++" in kernels.text) == ("note", True)


@pytest.mark.parametrize(
    ("text", "verdict", "message"),
    [
        ('pattern = "(?P<n>[0-9]+)"', "ok", "that of model asks for prefix; gives back n"),
        ('pattern = "(a"', "failed", "the pattern cannot be used"),
        ("max_copied_words = 5", "failed", "has no corpus.bin"),
    ],
)
def test_a_models_own_template_is_checked(text, verdict, message, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    (model / "template.toml").write_text(text)
    *_, last = diagnose(load_settings(model=str(model)))
    assert (last.verdict, message in last.text) == (verdict, True), last
