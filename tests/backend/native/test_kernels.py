import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from gpt2run.backend.native import build, c_api
from gpt2run.errors import UserError
from gpt2run.host import machine
from gpt2run.settings import load_settings
from tests.support.backends import backend_for, fetched

pytestmark = pytest.mark.slow


def checked(folder, machine="", compiler=("c++",), runner=(), change=lambda flags: flags):
    """Builds and runs kernels_check.cc, and gives the digest of each instruction set's results."""
    files = {f: flags for f, flags in build.source_flags(machine).items() if f.name != "ops.cc"}
    files[Path(__file__).with_name("kernels_check.cc")] = files[build.SOURCES / "dispatch.cc"]
    common = [*compiler, *build.FLAGS, "-O1", f"-I{build.SOURCES}"]
    with ThreadPoolExecutor(2) as pool:
        commands = [[*common, *change(flags), "-c", file] for file, flags in files.items()]
        list(pool.map(partial(subprocess.run, cwd=folder, check=True), commands))
    subprocess.run([*common, *folder.glob("*.o"), "-o", folder / "check"], check=True)
    done = subprocess.run([*runner, folder / "check"], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return dict(re.findall(r"(\S+) agrees, digest (\w+)", done.stdout))


@pytest.fixture(scope="module")
def own_digest(tmp_path_factory):
    sanitise = ["c++", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    digests = checked(tmp_path_factory.mktemp("own"), compiler=sanitise)
    del digests["reference"]
    return digests


def test_every_kernel_agrees_with_the_plain_one_under_the_sanitisers(own_digest):
    assert build.load_kernels(load_settings().cache_dir).name in own_digest
    assert len(set(own_digest.values())) == 1


def test_neon_gives_the_same_bits_under_qemu(tmp_path, own_digest):
    if not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
        pytest.skip("it needs g++-aarch64-linux-gnu and qemu-user")
    digests = checked(tmp_path, "aarch64", ["aarch64-linux-gnu-g++", "-static"], ["qemu-aarch64"])
    assert digests["neon"] in own_digest.values()
    older = ["qemu-aarch64", "-cpu", "cortex-a53", tmp_path / "check"]
    assert "neon" not in subprocess.run(older, capture_output=True, text=True, check=True).stdout


def test_avx512_gives_the_same_bits_when_emulated(tmp_path, own_digest):
    def emulate(flags):
        if "-mavx512f" in flags:
            return ["-mavx2", "-mfma", "-Wno-psabi", f"-I{Path(__file__).with_name('emulated')}"]
        return [re.sub(r'supports\("avx512\w+', 'supports("avx2', flag) for flag in flags]

    if "avx2" not in own_digest or not Path("/usr/include/simde").exists():
        pytest.skip("it needs AVX2 and libsimde-dev")
    digests = checked(tmp_path, change=emulate)
    assert digests["avx512"] == digests["avx512-vnni"] == own_digest["avx2"]


@pytest.fixture(
    params=["no compiler", "a failing compiler", "a broken library", "no C API", "no vectors"]
)
def no_kernels(request, tmp_path, monkeypatch):
    """Takes the native path away, and gives the words that should explain it."""
    monkeypatch.setenv("GPT2RUN_CACHE_DIR", str(tmp_path / "cache"))
    if request.param == "no vectors":
        monkeypatch.setattr("platform.machine", lambda: "riscv64")
        monkeypatch.setenv("CXX", "false")
        return "no vector kernel|could not build"
    if request.param == "a broken library":
        (tmp_path / "ops.so").write_text("not a library")
        monkeypatch.setattr(build, "build_ops", lambda _: tmp_path / "ops.so")
        return "could not be loaded"
    if request.param == "no C API":
        monkeypatch.setattr(build, "build_ops", lambda _: tmp_path / "ops.so")
        monkeypatch.setattr(c_api, "_api", c_api._api.__wrapped__)
        monkeypatch.setattr(c_api, "package_folder", lambda: tmp_path)
        return "C API or the kernels could not be loaded: .*libtensorflow_framework"
    monkeypatch.setenv("CXX", "false" if "failing" in request.param else "no-such-c++")
    return "could not build" if "failing" in request.param else r"no C\+\+ compiler"


def test_without_kernels_auto_serves_float32_and_int8_refuses(no_kernels, tiny_model, caplog):
    assert fetched(model=str(tiny_model)).facts["precision"] == "float32"
    (warning,) = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert "\n" not in warning
    assert re.search(no_kernels, warning)
    with pytest.raises(UserError, match=f"int8 cannot run here.*({no_kernels})"):
        fetched(model=str(tiny_model), precision="int8")


def test_the_ops_refuse_rows_outside_the_weights_or_the_cache(tiny_model):
    with backend_for(tiny_model, precision="int8") as backend:
        for token_ids, slot, start in (([9999], 0, 0), ([-1], 0, 0), ([1], 8, 0), ([1, 1], 0, 127)):
            with pytest.raises(Exception, match=r"out of range|outside the KV cache"):
                backend.logits(token_ids, slot, start)


def test_a_gpu_that_is_insisted_on_is_never_replaced_by_the_cpu(tiny_model, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(UserError, match="finds no GPU"):
        fetched(model=str(tiny_model), device="gpu")


def test_threads_that_are_not_pinned_follow_the_quota_down(tiny_model, monkeypatch):
    monkeypatch.setattr(machine, "default_threads", lambda: 4)
    catalogue, pinned = fetched(model=str(tiny_model)), fetched(model=str(tiny_model), threads=4)
    with closing(catalogue.open("tiny")) as backend:
        before = backend.logits([1, 2, 3])
        for quota, used in ((2, 2), (8, 4)):
            monkeypatch.setattr(machine, "default_threads", lambda quota=quota: quota)
            assert (catalogue.device.follow_cpu_quota(), pinned.device.follow_cpu_quota()) == (
                used,
                4,
            )
            assert (backend.logits([1, 2, 3]) == before).all()


@pytest.mark.parametrize("damaged", [b"", b"librarx"])
def test_a_damaged_library_is_built_again(tmp_path, monkeypatch, damaged):
    def compile_quickly(work):
        (work / "ops.so").write_bytes(b"library")
        return work / "ops.so"

    monkeypatch.setattr(build, "_compile", compile_quickly)
    build.build_ops(tmp_path).write_bytes(damaged)
    assert build.build_ops(tmp_path).read_bytes() == b"library"
    monkeypatch.setattr(build, "_compile", None)
    assert build.build_ops(tmp_path).read_bytes() == b"library"
