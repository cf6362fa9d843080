"""Compiles the native ops against the installed TensorFlow, once, and loads them."""

import ctypes
import hashlib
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
from typing import Literal, NamedTuple

from gpt2run.backend.native import c_api
from gpt2run.backend.native.instruction_sets import INSTRUCTION_SETS, KernelsName
from gpt2run.host.folders import writable_folder

log = logging.getLogger(__name__)

SOURCES = Path(__file__).with_name("kernels")
# Contraction is off so that every instruction set rounds at the same places.
FLAGS = ["-std=c++17", "-O3", "-fPIC", "-pthread", "-ffp-contract=off", "-fvisibility=hidden"]

_loaded: dict[str, ctypes.CDLL] = {}


class NativeUnavailable(Exception):
    """Why the native path cannot run here, in one line."""


class Kernels(NamedTuple):
    name: KernelsName
    library: Path

    def load(self) -> ctypes.CDLL:
        """TensorFlow registers an op once in a process, whichever folder its library came from."""
        if self.library.name not in _loaded:
            c_api.load_ops(self.library)
            _loaded[self.library.name] = c_api.open_library(self.library)
        return _loaded[self.library.name]


def load_kernels(cache_dir: Path, wanted: Literal["auto", KernelsName] = "auto") -> Kernels:
    """`auto` is the fastest, but never the reference kernels: float32 is faster than they are."""
    names = [name for name in sets_for() if name != "reference"] if wanted == "auto" else [wanted]
    try:
        for name in names:
            kernels = Kernels(name, build_ops(cache_dir))
            if kernels.load().gpt2run_can_run(name.encode()):
                return kernels
    except (c_api.TensorFlowError, OSError) as error:
        reason = " ".join(str(error).split())
        raise NativeUnavailable(
            f"TensorFlow's C API or the kernels could not be loaded: {reason}"
        ) from None
    raise NativeUnavailable(
        f"this CPU cannot run {wanted}"
        if wanted != "auto"
        else "there is no vector kernel for this CPU (it needs AVX2, or NEON with dot products)"
    )


def sets_for(machine: str = "") -> list[KernelsName]:
    machine = machine or platform.machine().lower()
    return [n for n, each in INSTRUCTION_SETS.items() if machine in (each.machines or [machine])]


def source_flags(machine: str = "") -> dict[Path, list[str]]:
    """The files to compile for a kind of machine, each with the flags that it alone needs."""
    own = {name: SOURCES / f"{name.replace('-', '_')}.cc" for name in INSTRUCTION_SETS}
    files = {file: list[str]() for file in sorted(SOURCES.glob("*.cc")) if file not in own.values()}
    table = ""
    for name in sets_for(machine):
        files[own[name]] = list(INSTRUCTION_SETS[name].flags)
        table += f'X("{name}", {own[name].stem}, {INSTRUCTION_SETS[name].supported}) '
    return files | {SOURCES / "dispatch.cc": [f"-DGPT2RUN_INSTRUCTION_SETS={table}"]}


def build_ops(cache_dir: Path) -> Path:
    """The shared library, from the cache folder if these sources were built for this TensorFlow."""
    installed = sorted(f.name for f in c_api.package_folder().parent.glob("tensorflow*.dist-info"))
    flags = FLAGS, list(source_flags().values())
    key = hashlib.sha256(repr((flags, sys.platform, platform.machine(), installed)).encode())
    for file in sorted([*SOURCES.glob("*.cc"), *SOURCES.glob("*.h")]):
        key.update(file.read_bytes())
    library = cache_dir / "kernels" / f"ops-{key.hexdigest()[:16]}.so"
    if _is_whole(library):
        return library
    library = writable_folder(library.parent) / library.name
    if not _is_whole(library):
        with tempfile.TemporaryDirectory(dir=library.parent) as work:
            built = _compile(Path(work))
            digest = hashlib.sha256(built.read_bytes()).hexdigest()
            library.with_suffix(".sha256").write_text(digest)
            built.replace(library)
    return library


def _is_whole(library: Path) -> bool:
    """Loading a damaged one could crash the process."""
    try:
        digest = hashlib.sha256(library.read_bytes()).hexdigest()
        return digest.encode() == library.with_suffix(".sha256").read_bytes()
    except OSError:
        return False


def _compile(work: Path) -> Path:
    compiler = shlex.split(os.environ.get("CXX", "")) or [
        next(filter(shutil.which, ("g++", "clang++")), "c++")
    ]
    if not shutil.which(compiler[0]):
        raise NativeUnavailable(f"there is no C++ compiler ({compiler[0]}); install g++")
    log.info("Compiling the int8 kernels; this happens once")
    tensorflow = c_api.package_folder()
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
