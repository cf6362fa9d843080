"""Runs `plan` and `gpus` in this process, and makes bench results whose true speed is known."""

import datetime
import json
import shlex
from pathlib import Path

from click.testing import CliRunner
from msgspec import structs

from gpt2run.cli import main
from gpt2run.cloud.market.market import load_market
from gpt2run.cloud.plan.latency import Container, Lengths, closed_loop
from gpt2run.cloud.plan.sizes import SIZES
from gpt2run.cloud.plan.speed import Speed
from gpt2run.loadtest.results import Result, Sample, Workload, summarise, write_result

ROOT = Path(__file__).parents[2]
EXPORTS = Path(__file__).parent / "gpus" / "exports"
MARKET = load_market(today=datetime.date(2026, 12, 25))
# Not the stated model's: slower at compute than its fast end, and faster at reading.
TRUE_SPEED = Speed((3e-3, 6e-4, 4.4e-4, 1e-6, 4e-7), 3e-3, 24)


def invoke(line, *more):
    words = [*shlex.split(line), *map(str, more)]
    return CliRunner().invoke(main, words, catch_exceptions=False, env={"COLUMNS": "80"})


def output(line, *more):
    result = invoke(line, *more)
    assert result.exit_code == 0, result.output
    return result.stdout


def report(line, *more):
    return json.loads(output(line, *more, "--json"))


def refusal(line, *more):
    result = invoke(line, *more)
    assert result.exit_code != 0 and not result.stdout
    return result.stderr


def write_bench(path, speed=TRUE_SPEED, levels=(1, 4, 16), **server):
    """Made up, by simulating `speed`."""
    container, points = Container(speed, 16, Lengths(6, 64)), []
    for clients in levels:
        run = closed_loop(container, clients, 3 * clients)
        samples = [Sample("whole", seconds, 64) for seconds in run.latencies_s]
        points.append(structs.replace(summarise(samples, run.seconds, None), concurrency=clients))
    facts = {"device": "cpu", "precision": "int8", "kernels": "avx2", "threads": 2}
    facts |= {"hardware": "a made-up CPU", "parameters": SIZES["124M"].parameters, "max_batch": 16}
    workload = Workload(prompt_tokens=6, new_tokens=64)
    result = Result(date="2026-12-25", server=facts | server, workload=workload, points=points)
    write_result(result, path)
    return path
