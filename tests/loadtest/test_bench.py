"""`gpt2run bench` against a server with several workers."""

import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from gpt2run.cli import main
from gpt2run.errors import UserError
from gpt2run.loadtest.results import (
    Percentiles,
    Sample,
    Workload,
    read_result,
    summarise,
    write_result,
)
from gpt2run.loadtest.traffic import Target, request_fields
from tests.support.events import metric
from tests.support.server import Server, free_port, gpt2run, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(slow_model):
    with Server(model=slow_model, workers=3, max_batch=4, max_queue=2, deadline_ms=0) as running:
        yield running


def test_bench_measures_both_loops_and_saves_what_it_prints(server, tmp_path):
    before = metric(server, "requests_total", route="/generate", outcome="ok")
    done = gpt2run(
        *("bench", server.url, "--concurrency=1,12", "--rate=20", "--seconds=1", "--stream"),
        *("--max-requests=15", "--tokens=200", "--prompt-tokens=30"),
        *("--out", tmp_path / "result.json", "--plot", tmp_path / "plot.png"),
    )
    result = read_result(tmp_path / "result.json")
    alone, crowded, open_loop = result.points
    assert (result.workload.prompt_tokens, result.server["max_batch"]) == (30, 4)
    assert (alone.refused, crowded.refused > 0, open_loop.rate) == (0, True, 20)
    assert alone.tokens_per_s == pytest.approx(alone.good * 200 / alone.seconds)
    assert alone.first_token_s.p50 < alone.latency_s.p50
    assert all(0 < point.sent <= 15 and not point.failed for point in result.points)
    expected = before + 1 + sum(point.good for point in result.points)
    wait_until(
        lambda: metric(server, "requests_total", route="/generate", outcome="ok") == expected
    )
    assert f"{alone.tokens_per_s:.0f}" in done.stdout
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("path", ["/", "/generate", "/v1/"])
def test_bench_takes_the_urls_that_clients_are_given(server, path):
    assert Target(server.url + path).ask("/ready")["max_batch"] == 4


def test_bench_explains_a_wrong_url():
    assert "expected a URL" in gpt2run("bench", "localhost:8080").stderr
    assert "no gpt2run server answers" in gpt2run("bench", f"http://127.0.0.1:{free_port()}").stderr


def test_goodput_counts_only_what_was_whole_and_on_time():
    samples = [Sample("whole", 1, 10), Sample("whole", 3, 10), Sample("cut", 1, 4)]
    point = summarise([*samples, Sample("refused", 0.1), Sample("failed", 9)], 2, deadline_s=2)
    assert (point.good, point.late, point.refused, point.failed) == (1, 2, 1, 1)
    assert (point.tokens_per_s, point.goodput_per_s) == (12, 5)
    assert Percentiles.of(range(1, 101)) == Percentiles(50, 95, 99)


def test_a_stored_result_of_format_1_opens_and_a_later_one_asks_for_an_upgrade(tmp_path):
    result = read_result(Path(__file__).parents[1] / "fixtures" / "bench-v1.json")
    assert [point.concurrency for point in result.points] == [1, 16, None]
    (tmp_path / "later.json").write_text('{"version": 2}')
    with pytest.raises(UserError, match="upgrade"):
        read_result(tmp_path / "later.json")


def test_a_result_that_cannot_be_read_or_written_is_named(tmp_path):
    result = read_result(Path(__file__).parents[1] / "fixtures" / "bench-v1.json")
    with pytest.raises(UserError, match="cannot write"):
        write_result(result, tmp_path / "no" / "result.json")
    with pytest.raises(UserError, match="cannot read"):
        read_result(tmp_path / "absent.json")
    (tmp_path / "list.json").write_text("[]")
    with pytest.raises(UserError, match="expected a result"):
        read_result(tmp_path / "list.json")


def test_a_failed_request_keeps_the_servers_reason(server):
    sample = Target(server.url).generate({"length": -1}, time.monotonic())
    assert (sample.outcome, sample.problem[:12]) == ("failed", "400: 'length")
    gone = Target(f"http://127.0.0.1:{free_port()}").generate({}, time.monotonic())
    assert (gone.outcome, "refused" in gone.problem) == ("failed", True)


def bench_with(monkeypatch, server, samples, *arguments):
    """The prefixes that were sent, and the command's result. `samples` are the answers."""
    prefixes = []

    def generate(self, fields, due_at):
        prefixes.append(fields["prefix"])
        return samples[len(prefixes) % len(samples)]

    monkeypatch.setattr(Target, "generate", generate)
    return prefixes, CliRunner().invoke(main, ["bench", server.url, *map(str, arguments)])


def test_bench_records_the_rate_and_the_mean_length_that_it_had(server, monkeypatch, tmp_path):
    samples = [Sample("whole", 0.1, 10), Sample("whole", 0.1, 30)]
    arguments = ("--rate=21", "--seconds=0.2", "--prompt-tokens=30", "--out", tmp_path / "r.json")
    prefixes, done = bench_with(monkeypatch, server, samples, *arguments)
    result = read_result(tmp_path / "r.json")
    assert (done.exit_code, len(set(prefixes))) == (0, 4)
    assert (result.points[0].sent, result.points[0].rate, result.workload.new_tokens) == (4, 20, 20)


def test_bench_fails_when_it_measured_nothing(server, monkeypatch):
    dead = [Sample("failed", 0.1, problem="Connection refused")]
    _, done = bench_with(monkeypatch, server, dead, "--rate=20,40", "--seconds=0.2")
    assert (done.exit_code, "4 of 4 requests failed" in done.stderr) == (1, True)
    _, done = bench_with(monkeypatch, server, dead, "--rate=0.1", "--seconds=3")
    assert (done.exit_code, "raise --seconds to 10" in done.stderr) == (1, True)


def test_bench_fills_a_templates_fields(tiny_model, tmp_path):
    (template := tmp_path / "cards.toml").write_text(
        'prompt = "{kind} {name}"\n[fields.kind]\nallowed = ["a", "b"]\n'
        "[fields.name]\nrequired = true"
    )
    with Server(model=tiny_model, template=template) as server:
        target, workload = Target(server.url), Workload(prompt_tokens=6, new_tokens=4)
        fields = request_fields(target, workload)
        assert {fields()["kind"] for _ in range(60)} == {"a", "b"}
        assert target.generate(fields(), 0).outcome == "whole"
        words = ["bench", server.url, "--concurrency=1", "--max-requests=2", "--tokens=4"]
        done = gpt2run(*words, "--field=name=xxxxxxxxxxx", "--out", tmp_path / "result.json")
        assert read_result(tmp_path / "result.json").workload.prompt_tokens == 13, done.stderr
        assert "its template has kind, name" in gpt2run(*words, "--field=nam=x").stderr
