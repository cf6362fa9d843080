"""Compiles the native ops against the installed TensorFlow, once, into the cache."""

import hashlib
import importlib.metadata
import importlib.util
import logging
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpt2run.host.folders import writable_folder

log = logging.getLogger(__name__)

SOURCES = Path(__file__).with_name("kernels")
# Contraction is off so that every instruction set rounds at the same places.
FLAGS = ["-std=c++17", "-O3", "-fPIC", "-pthread", "-ffp-contract=off", "-fvisibility=hidden"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_X86_FLAGS = {
    "avx2.cc": _AVX2,
    "avx512_vnni.cc": [*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512vnni"],
}


class NativeUnavailable(Exception):
    """Why the native path cannot run here, in one line."""


def is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def source_flags() -> dict[Path, list[str]]:
    """The files to compile for this machine, each with the flags that it alone needs."""
    files = [f for f in sorted(SOURCES.glob("*.cc")) if is_x86() or f.name not in _X86_FLAGS]
    return {file: _X86_FLAGS.get(file.name, []) for file in files}


def build_ops(cache_dir: Path) -> Path:
    """The shared library, from the cache if these sources were built for this TensorFlow."""
    key = hashlib.sha256(repr((FLAGS, _X86_FLAGS, sys.platform, platform.machine())).encode())
    key.update(importlib.metadata.version("tensorflow").encode())
    for file in sorted([*SOURCES.glob("*.cc"), *SOURCES.glob("*.h")]):
        key.update(file.read_bytes())
    library = cache_dir / "kernels" / f"ops-{key.hexdigest()[:16]}.so"
    if os.path.exists(library):
        return library
    library = writable_folder(library.parent) / library.name
    if not library.exists():
        with tempfile.TemporaryDirectory(dir=library.parent) as work:
            _compile(Path(work)).replace(library)
    return library


def _compile(work: Path) -> Path:
    compiler = shlex.split(os.environ.get("CXX", "")) or [
        next(filter(shutil.which, ("g++", "clang++")), "c++")
    ]
    if not shutil.which(compiler[0]):
        raise NativeUnavailable(f"there is no C++ compiler ({compiler[0]}); install g++")
    log.info("Compiling the int8 kernels; this happens once")
    spec = importlib.util.find_spec("tensorflow")
    assert spec and spec.origin
    tensorflow = Path(spec.origin).parent
    objects = {file: str(work / f"{file.stem}.o") for file in source_flags()}
    common = [*compiler, *FLAGS, "-isystem", str(tensorflow / "include"), "-c"]
    commands = [[*common, *own, str(f), "-o", objects[f]] for f, own in source_flags().items()]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(_run, commands))
    framework = (
        ["-undefined", "dynamic_lookup"]
        if sys.platform == "darwin"
        else [f"-L{tensorflow}", "-l:libtensorflow_framework.so.2"]
    )
    library = work / "ops.so"
    _run([*compiler, "-shared", "-pthread", *objects.values(), *framework, "-o", str(library)])
    return library


def _run(command: list[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit code {done.returncode}"]
        first_error = next((line for line in lines if "error" in line), lines[-1])
        raise NativeUnavailable(f"{command[0]} could not build the kernels: {first_error}")
