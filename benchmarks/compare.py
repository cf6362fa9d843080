"""gpt2run through HTTP beside its peers in process, in alternating rounds on the same cores."""

import itertools
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from benchmarks import avx2, models
from benchmarks.bandwidth import read_bytes_per_s
from benchmarks.catalogue import MAIN_ROWS, PEERS, SMOLLM2
from benchmarks.contenders import US, Peer, PeerProcess
from benchmarks.divergence import Divergence
from benchmarks.launcher import BUILD, Server
from benchmarks.plot import plot
from benchmarks.report import Comparison, markdown
from benchmarks.rounds import run_row
from benchmarks.rows import ROWS, Row
from gpt2run.console.wording import counted
from gpt2run.host import machine
from gpt2run.settings import Settings

STOCK = "124M"
MODELS: dict[str, Callable[[], Path]] = {
    STOCK: models.stock_model,
    "355M": models.random_355m,
    "SmolLM2": models.smollm2,
}
MAIN_ROUNDS, FURTHER_ROUNDS = 9, 3
TEST_DATA = os.environ.get("GPT2RUN_TEST_DATA")


@dataclass(frozen=True)
class Conditions:
    peers: Sequence[Peer]
    rounds: int | None
    threads: int
    avx2: bool
    baseline: str = ""
    peer_rounds: int = 3

    def settings(self, model: Path) -> dict[str, Any]:
        """Ours. The precision is named so that a fall back to float32 is an error."""
        return {
            "model": str(model),
            "device": "cpu",
            "precision": "int8",
            "kernels": "avx2" if self.avx2 else "auto",
            "threads": self.threads,
        }


def measure(
    rows: Sequence[Row], plan: Conditions, divergence: Divergence | None, comparison: Comparison
) -> None:
    """Adds the results of these rows, which share a model."""
    size = rows[0].model
    tokenizer = models.tokenizer_of(model := MODELS[size]())
    with ExitStack() as stack:
        loaded: list[list[PeerProcess]] = []
        for peer in plan.peers:
            if any(peer.runs(row.name) for row in rows):
                batched = any(row.clients > 1 for row in rows)
                loaded.append(_start(peer, model, plan, batched, stack, comparison))
        server = stack.enter_context(Server(**plan.settings(model)))
        facts = server.json("/ready")
        if plan.avx2 and facts["kernels"] != "avx2":
            raise RuntimeError(f"{US} runs {facts['kernels']}, not AVX2")
        comparison.versions[US] = "{version}, {precision} with {kernels}".format_map(facts)

        ports = {US: server.port}
        if plan.baseline and size != "SmolLM2":  # An earlier commit may not serve it.
            earlier = stack.enter_context(Server(plan.baseline, **plan.settings(model)))
            ports[plan.baseline] = earlier.port
            comparison.versions[plan.baseline] = f"{US} at that commit"

        fewer = {peer.name: plan.peer_rounds for peer in plan.peers}
        for row in rows:
            comparison.bandwidths.append(read_bytes_per_s(plan.threads))
            peers = [processes for processes in loaded if processes[0].peer.runs(row.name)]
            rounds = plan.rounds or (MAIN_ROUNDS if row.main else FURTHER_ROUNDS)
            comparison.results.append(run_row(row, ports, peers, tokenizer, rounds, fewer))

        if divergence and size == STOCK:
            for processes in (each for each in loaded if each[0].peer.has_logits):
                name = processes[0].peer.name
                first = next(r.turns[name] for r in comparison.results if name in r.turns)
                [process] = [each for each in processes if each.setup.name == first.setup]
                comparison.kls[name] = divergence.of_peer(process)


def _start(
    peer: Peer,
    model: Path,
    plan: Conditions,
    batched: bool,
    stack: ExitStack,
    comparison: Comparison,
) -> list[PeerProcess]:
    folder = peer.prepare(model)
    if plan.avx2:
        peer, notes = avx2.hold(peer, folder)
        comparison.notes += [note for note in notes if note not in comparison.notes]
    processes = [
        stack.enter_context(closing(PeerProcess(peer, setup, folder, plan.threads)))
        for setup in peer.setups
        if batched or not setup.batches_only
    ]
    comparison.versions[peer.name] = processes[0].version
    return processes


def _pin(threads: int) -> None:
    """Children inherit this, so our HTTP workers and the client get no cores of their own."""
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        if threads > len(cores):
            raise click.BadParameter(f"there are {len(cores)} cores", param_hint="--threads")
        os.sched_setaffinity(0, cores[:threads])


def _select(option: str, known: Sequence[Any], groups: dict[str, Sequence[str]]) -> Any:
    """A flag that takes names, or groups of them, with commas between."""
    names = [each.name for each in known]
    groups = {"all": names, **groups}
    choices = f"any of {', '.join([*groups, *names])}"

    def parse(_context: object, _option: object, text: str) -> list[Any]:
        wanted = {name for word in text.split(",") for name in groups.get(word, [word])}
        if unknown := sorted(wanted - set(names)):
            raise click.BadParameter(f"expected {choices}; got {unknown[0]!r}")
        return [each for each in known if each.name in wanted]

    return click.option(option, default="all", callback=parse, help=f"With commas: {choices}.")


@click.command(help=__doc__)
@_select("--rows", ROWS, {"main": MAIN_ROWS, "smollm2": SMOLLM2})
@_select("--peers", PEERS, {"none": []})
@click.option(
    "--rounds",
    type=click.IntRange(1, 100),
    help=f"By default {MAIN_ROUNDS} on the main rows, else {FURTHER_ROUNDS}. Peers take three.",
)
@click.option("--threads", type=click.IntRange(1), default=machine.default_threads())
@click.option(
    "--avx2", "held", is_flag=True, help="Hold us and CTranslate2 to AVX2, and no others."
)
@click.option("--baseline", default="", metavar="COMMIT", help="Also run gpt2run at that commit.")
@click.option("--kl/--no-kl", default=True, help="Measure the KL from float32.")
@click.option(
    "--text",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The text for the KL. By default $GPT2RUN_TEST_DATA/wikitext-2-excerpt.txt.",
)
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default=BUILD / "compare",
    help="The folder for the table and the plot.",
)
def main(
    rows: list[Row],
    peers: list[Peer],
    rounds: int | None,
    threads: int,
    held: bool,
    baseline: str,
    kl: bool,
    text: Path | None,
    out: Path,
) -> None:
    _pin(threads)
    out.mkdir(parents=True, exist_ok=True)
    conditions = f"{machine.cpu_name()}, {counted(threads, 'thread')}"
    comparison = Comparison(f"{conditions}, held to AVX2." if held else f"{conditions}.")
    if held:
        peers = [peer for peer in peers if avx2.can_hold(peer)]
    comparison.baseline = baseline
    plan = Conditions(peers, rounds, threads, held, baseline)

    divergence = None
    text = text or (Path(TEST_DATA, "wikitext-2-excerpt.txt") if TEST_DATA else None)
    if kl and text:
        try:
            divergence = Divergence(models.stock_model(), models.stock_tokenizer(), text)
        except (OSError, ValueError) as error:
            raise click.BadParameter(str(error), param_hint="--text") from None
    elif kl:
        comparison.notes.append("The KL was not measured: name a text with --text.")

    try:
        for _, group in itertools.groupby(rows, lambda row: row.model):
            measure(list(group), plan, divergence, comparison)
        if divergence:  # last, since its threads would stay in this process
            ours = divergence.of_ours(Settings(**plan.settings(models.stock_model())))
            comparison.kls = {US: ours} | comparison.kls
    except BaseException:
        if comparison.results:
            click.echo(f"Unfinished, so no files were written. So far:\n\n{markdown(comparison)}")
        raise

    name = "compare-avx2" if held else "compare"
    click.echo(markdown(comparison))
    (out / f"{name}.md").write_text(markdown(comparison), encoding="utf-8")
    plot(comparison, out / f"{name}.png")
    click.echo(f"Wrote {out / name}.md and .png", err=True)


if __name__ == "__main__":
    main()
