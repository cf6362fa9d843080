"""Six 124M models under a budget for two, and a thousand tiny ones."""

import shutil
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from benchmarks.bundles import bundle_of
from benchmarks.footprint import pss_mb, sampling
from benchmarks.harness import Spread, closed_loop, ratio
from benchmarks.launcher import BUILD, Server
from benchmarks.models import building, stock_model
from tests.support.models import write_transformers

NAMES = [f"variant-{number}" for number in range(6)]
BUDGET_MB = 260
REQUEST = {"prefix": "Once upon a time there was", "length": 64, "top_k": 40, "seed": 1}


def variant(name: str) -> Path:
    """GPT-2 with a little seeded noise in every block, as fine-tuning would leave."""
    source = BUILD / "models" / name
    if not (BUILD / "bundles" / name).exists():
        shutil.copytree(
            stock_model(),
            source,
            ignore=shutil.ignore_patterns("*.safetensors"),
            dirs_exist_ok=True,
        )
        weights, noise = (
            load_file(stock_model() / "model.safetensors"),
            np.random.default_rng(NAMES.index(name)),
        )
        for key, value in weights.items():
            if key.endswith("c_fc.weight"):
                weights[key] = value + 0.02 * noise.standard_normal(value.shape, np.float32)
        save_file(weights, source / "model.safetensors")
    bundle = bundle_of(source, name)
    shutil.rmtree(source, ignore_errors=True)
    return bundle


def six_models() -> None:
    bundles, alone = {name: variant(name) for name in NAMES}, {}
    for name, bundle in bundles.items():
        with Server(model=bundle) as server:
            alone[name] = closed_loop(server.port, [REQUEST] * 16, 16).replies[0].json()["text"]
            one_model_mb = pss_mb(server)
    folder = BUILD / "six"
    folder.mkdir(exist_ok=True)
    for name, bundle in bundles.items():
        if not (folder / name).exists():
            (folder / name).symlink_to(bundle)

    with Server(models_dir=folder, weights_cache=f"{BUDGET_MB}MB") as server:
        requests = [REQUEST | {"model": name} for name in NAMES]
        with sampling(lambda: pss_mb(server)) as readings:
            replies = closed_loop(server.port, requests * 2, 1).replies
            replies += closed_loop(server.port, requests * 4, 24).replies
        same = sum(r.json()["text"] == alone[n] for r, n in zip(replies, NAMES * 6, strict=True))
        print(f"{same} of {len(replies)} replies are as alone; {len(set(alone.values()))} texts")
        extra = max(readings) - one_model_mb
        print(f"peak memory over one model's: {extra:+.0f} MB (target: at most {BUDGET_MB + 100})")

        for each in requests:  # leaves the first ones evicted
            server.json("/generate", each | {"length": 1})
        loads, waits = server.metric("model_loads_total"), []
        for each in requests * 2:
            evicted, resident = closed_loop(server.port, [each | {"length": 1}] * 2, 1).replies
            waits.append(evicted.seconds - resident.seconds)
        loads = server.metric("model_loads_total") - loads
        print(f"evicted less resident: {Spread.of(waits):.2f} s in {loads:.0f} loads (0.5)")

        with Server(model=bundles[NAMES[0]]) as single:
            speeds = [
                [
                    closed_loop(each.port, [REQUEST] * 48, 16).tokens_per_s()
                    for each in (server, single)
                ]
                for _ in range(8)
            ]
        many, one = zip(*speeds[1:], strict=True)
        print(f"one model's throughput, among six over alone: {ratio(many, one):.2f}")


def tiny_models(count: int) -> Path:
    target = BUILD / f"tiny-{count}"
    if not target.exists():
        bundle = bundle_of(write_transformers(BUILD / "models" / "tiny"), "tiny")
        with building(target) as folder:
            for number in range(count):
                shutil.copytree(bundle, folder / f"m{number:04}")
    return target


def thousand_models() -> None:
    for count in (10, 1000):
        folder, started_at = tiny_models(count), time.monotonic()
        with Server(models_dir=folder, weights_cache="300kB") as server:
            seconds = time.monotonic() - started_at
            print(f"{count} models: ready in {seconds:.1f} s, {pss_mb(server):.0f} MB")
            for lap in range(3):
                names = (f"m{number % count:04}" for number in range(1000))
                closed_loop(
                    server.port, [{"model": name, "length": 2} for name in names], 1
                ).usages()
                evictions, runner = server.metric("model_evictions_total"), server.processes()[1]
                print(
                    f"  after {evictions:.0f} evictions: {pss_mb(server):.0f} MB, "
                    f"{runner.num_fds()} files, {runner.num_threads()} threads"
                )
                if count == 10 and lap == 0:
                    break


if __name__ == "__main__":
    six_models()
    thousand_models()
