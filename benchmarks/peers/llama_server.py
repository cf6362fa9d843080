"""llama.cpp's own server, called through HTTP as gpt2run is."""

import shutil
import subprocess
from pathlib import Path

from benchmarks import llama_server
from benchmarks.harness import closed_loop
from benchmarks.peers.work import Work


def convert(_source: Path, folder: Path) -> None:
    shutil.copy(llama_server.model_folder() / "q8_0.gguf", folder)


class Model:
    def __init__(self, folder: Path, threads: int, speculation: str = "none") -> None:
        if not (binary := llama_server.program()):
            raise RuntimeError("llama-server is not installed, and there is no micromamba")
        said = subprocess.run([binary, "--version"], capture_output=True, text=True).stderr
        self.version = said.partition("version: ")[2].split()[0]
        server = llama_server.start(binary, folder, threads, 16, "--spec-type", speculation)
        self._port = server.__enter__().port  # it ends with this process's group

    def generate(self, work: Work) -> list[int]:
        fields = {"n_predict": work.new_tokens, "ignore_eos": True, "min_p": 0}
        fields |= {"temperature": work.temperature, "top_k": work.top_k, "top_p": work.top_p}
        requests = [fields | {"prompt": ids} for ids in work.prompt_ids]
        load = closed_loop(self._port, requests, len(requests), "/completion")
        return [reply.json()["tokens_predicted"] for reply in load.replies]
