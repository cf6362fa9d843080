"""The server's peak memory with a full window in every slot, for sizing a Cloud Run instance.

python -m tests.deploy.measure_memory 124M|355M
355M has random weights, which take the same room as trained ones.
"""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import requests

from gpt2run.cloud.manifests.presets import CPU_124M
from gpt2run.host import machine
from tests.support.models import tiny_shape, write_transformers
from tests.support.server import GPT2RUN, Server


def measure(bundle):
    batch = CPU_124M.max_batch
    fields = {"prefix": " the" * 900, "length": 1023, "temperature": 0}
    with Server(model=bundle, max_batch=batch) as server, ThreadPoolExecutor(batch) as pool:

        def used():  # shared pages count once, and mapped files count too
            return sum(process.memory_full_info().pss for process in server.processes())

        def generate():
            return requests.post(f"{server.url}/generate", json=fields, timeout=1800).json()

        idle, peak, busiest = used(), 0, 0
        replies = [pool.submit(generate) for _ in range(batch)]
        while not all(reply.done() for reply in replies):
            peak = max(peak, used())
            busiest = max(busiest, server.get("/ready").json().get("running", 0))
            time.sleep(0.25)
        peak = max(peak, used())
        resident = sum(process.memory_info().rss for process in server.processes())
    usages = [reply.result()["usage"] for reply in replies]
    shortest = min(usage["prompt_tokens"] + usage["completion_tokens"] for usage in usages)
    print(f"{machine.cpu_name()}: {busiest} at once, each of at least {shortest} tokens")
    print(f"PSS: idle {idle >> 20} MiB, peak {peak >> 20} MiB. RSS after: {resident >> 20} MiB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        source = sys.argv[1]
        if source == "355M":
            shape = tiny_shape(n_vocab=50257, n_ctx=1024, n_embd=1024, n_head=16, n_layer=24)
            source = write_transformers(Path(work, "random"), shape)
        bundle = Path(work, "bundle")
        prepare = [*GPT2RUN, "prepare", source, "--precision", "int8", "--out", bundle]
        subprocess.run(prepare, check=True)
        measure(bundle)
