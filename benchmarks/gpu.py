"""gpt2run through HTTP beside transformers in process, both in float16 on one GPU.

Needs TensorFlow with CUDA in our environment. `--device cpu` is a rehearsal, and has no target.
"""

from contextlib import ExitStack, closing
from pathlib import Path

import click

from benchmarks.contenders import US, Peer, PeerProcess, Setup
from benchmarks.launcher import BUILD, Server
from benchmarks.models import stock_model, stock_tokenizer
from benchmarks.plot import plot
from benchmarks.report import Comparison, markdown
from benchmarks.rounds import run_row
from benchmarks.rows import Row, Target
from gpt2run.host import machine

PEER = "transformers"
TARGET = Target(PEER, 3)
# Prompt and new tokens. torch's float16 is so slow on most CPUs that a rehearsal takes the fewest.
TOKENS = {"gpu": (6, 64), "cpu": (1, 2)}


@click.command(help=__doc__)
@click.option("--device", type=click.Choice(["gpu", "cpu"]), default="gpu", show_default=True)
@click.option("--rounds", type=click.IntRange(1, 100), default=5, show_default=True)
@click.option("--gpu-memory", default="4GiB", show_default=True, help="Our share of the card.")
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default=BUILD / "gpu",
    help="The folder for the table and the plot.",
)
def main(device: str, rounds: int, gpu_memory: str, out: Path) -> None:
    on_gpu, threads, model = device == "gpu", machine.default_threads(), stock_model()
    setups = tuple(
        Setup(f"{cache} cache", {"device": "cuda" if on_gpu else "cpu", "cache": cache})
        for cache in ("dynamic", "static")
    )
    peer = Peer(PEER, "transformers float16", "transformers", "reference", setups, 2)
    folder = peer.prepare(model)
    out.mkdir(parents=True, exist_ok=True)
    conditions = f"{machine.cpu_name()}, {threads} threads."
    comparison = Comparison(conditions if on_gpu else f"A rehearsal on the CPU: {conditions}")

    with ExitStack() as stack:
        server = stack.enter_context(
            Server(
                model=model,
                device=device,
                precision="float16",
                threads=threads,
                max_batch=16,
                gpu_memory=gpu_memory if on_gpu else None,
            )
        )
        processes = [
            stack.enter_context(closing(PeerProcess(peer, setup, folder, threads)))
            for setup in setups
        ]
        facts = server.json("/ready")
        comparison.versions = {
            US: "{version}, {precision} on the {device}".format_map(facts),
            PEER: processes[0].version,
        }
        for clients, name in ((1, "1 client"), (16, "16 clients")):
            sizes = TOKENS[device]  # the trial's too, so that it compiles these shapes
            title = f"{name}, {sizes[0]} + {sizes[1]} tokens"
            row = Row(name, title, clients, *sizes, sizes, targets=(TARGET,) if on_gpu else ())
            result = run_row(row, {US: server.port}, [processes], stock_tokenizer(), rounds)
            comparison.results.append(result)

    click.echo(markdown(comparison))
    (out / "gpu.md").write_text(markdown(comparison), encoding="utf-8")
    plot(comparison, out / "gpu.png")


if __name__ == "__main__":
    main()
