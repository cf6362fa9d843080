"""The server's memory: with long requests under small limits, and over time without one."""

import sysconfig
from pathlib import Path

from benchmarks.bundles import bundle_355m, qwen_bundle, smollm2_bundle, stock_bundle
from benchmarks.footprint import anonymous_mb, evict, limited, pss_mb, sampling
from benchmarks.harness import closed_loop, markdown_table
from benchmarks.launcher import Server
from benchmarks.models import tokenizer_of
from benchmarks.rows import Row
from gpt2run.models.bundle.reader import read_manifest
from gpt2run.models.bundle.screen import screen_bytes
from gpt2run.models.memory import MemoryBudget, resident_bytes

SHORT = [{"prefix": "Once upon a time", "length": 64}] * 16


def long_requests(bundle: Path, count: int, number: int = 0) -> list[dict[str, object]]:
    work = Row("", "", count, 900, 120, (0, 0)).work(tokenizer_of(bundle), number)
    return [{"prefix": prompt, "length": 120} for prompt in work.prompts]


def under_a_limit(name: str, bundle: Path, limit_mib: int) -> list[str]:
    shape = read_manifest(bundle).shape
    weights_mb = resident_bytes(shape, "int8") / 1e6
    if MemoryBudget.on_host(limit_mib * 2**20).must_skip_screening(shape, None):
        weights_mb -= screen_bytes(shape) / 1e6
    requests = long_requests(bundle, 12)
    evict([bundle, Path(sysconfig.get_path("purelib"))])  # so that the cgroup is charged for them
    with (
        limited(limit_mib * 2**20, model=bundle) as (server, how),
        sampling(lambda: anonymous_mb(server) + weights_mb, 0.25) as needed,
        sampling(lambda: pss_mb(server), 0.25) as resident,
    ):
        load = closed_loop(server.port, requests, 12)
    replies = [reply.json() for reply in load.replies if reply.status == 200]
    whole = sum(reply["finish_reason"] == "length" for reply in replies)
    return [
        f"{name} in {limit_mib} MiB, by {how}",
        f"{whole} of 12 in {load.seconds:.0f} s",
        f"{max(needed):.0f} MB, {max(needed) * 1e6 / 2**20 / limit_mib:.0%}",
        f"{max(resident):.0f} MB",
    ]


def without_a_limit() -> None:
    with Server(model=stock_bundle()) as server:
        print(f"idle: {anonymous_mb(server):.0f} MB anonymous, {pss_mb(server):.0f} MB resident")
        closed_loop(server.port, SHORT, 16).usages()
        one_worker, full = anonymous_mb(server), []
        for number in range(3):
            filters = {"top_p": 0.3 * number, "repetition_penalty": 1.1}
            requests = [each | filters for each in long_requests(stock_bundle(), 16, number)]
            closed_loop(server.port, requests, 16).usages()
            full.append(f"{anonymous_mb(server):.0f}")
        print(f"after each filling of all 16 contexts: {', '.join(full)} MB anonymous")
    with Server(model=stock_bundle(), workers=4) as server:
        closed_loop(server.port, SHORT * 4, 16).usages()
        print(f"each further worker: {(anonymous_mb(server) - one_worker) / 3:.0f} MB")


def main() -> None:
    header = ["12 requests of 900 + 120", "Whole", "Anonymous + weights (90%)", "Resident"]
    sizes = (
        ("124M", stock_bundle(), 512),
        ("355M", bundle_355m(), 1024),
        ("SmolLM2-135M", smollm2_bundle(), 512),
        ("Qwen2.5-0.5B", qwen_bundle(), 1024),
    )
    print(markdown_table(header, [under_a_limit(*size) for size in sizes]))
    without_a_limit()


if __name__ == "__main__":
    main()
