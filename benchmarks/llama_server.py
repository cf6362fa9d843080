"""llama.cpp's own HTTP server, from the PATH or conda-forge's build, on the peer's Q8_0 model."""

import shutil
import subprocess
from pathlib import Path

from benchmarks.catalogue import PEERS
from benchmarks.launcher import BUILD, Service
from benchmarks.models import stock_model


def program() -> Path | None:
    if found := shutil.which("llama-server"):
        return Path(found)
    prefix = BUILD / "llama-server"
    if not prefix.exists() and shutil.which("micromamba"):
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", prefix]
        subprocess.run([*create, "--channel", "conda-forge", "llama.cpp=*=cpu*"], check=True)
    return prefix / "bin" / "llama-server" if prefix.exists() else None


def model_folder() -> Path:
    return next(peer for peer in PEERS if peer.name == "llama-cpp").prepare(stock_model())


def start(binary: Path, folder: Path, threads: int, slots: int, *flags: str) -> Service:
    sizes = ["--threads", threads, "--parallel", slots, "--ctx-size", 1024 * slots]
    command = [binary, "--model", folder / "q8_0.gguf", "--host", "127.0.0.1", *sizes, *flags]
    return Service(lambda port: [*command, "--port", port])
