"""The docs say what the code does, and their local commands run."""

import os
import pkgutil
import re
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest

from gpt2run.cli import COMMANDS, main
from gpt2run.client.errors import STATUSES
from tests.support.generated_pages import GENERATED
from tests.support.server import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
RELEASED = ROOT / "tests/fixtures/v0.2/examples.txt"  # every example in the docs of release 0.2.0
SCRIPTS = [ROOT / "Dockerfile", *sorted(f for f in ROOT.glob("deploy/*.*") if f.is_file())]
EXAMPLES = [
    pytest.param(language, block, id=f"{path.parent.name}-{path.name}-{number}")
    for path in (*PAGES, RELEASED)
    for number, (language, block) in enumerate(
        re.findall(r"```(\w+)\n(.*?)```", path.read_text(), re.S)
    )
    if language in ("sh", "python")
    and "localhost:8080" in block
    and not re.search(r"make |serve|docker", block)
]


@pytest.mark.parametrize("path", GENERATED, ids=lambda path: path.name)
def test_a_generated_page_is_current(path):
    assert path.read_text() == GENERATED[path](), "run `make docs`"


def test_every_flag_is_explained_in_its_commands_help():
    options = [p for name in COMMANDS for p in main.get_command(None, name).params]
    assert [p.opts for p in options if isinstance(p, click.Option) and not p.help] == []


def test_the_guide_is_short_and_the_reference_lists_every_page():
    assert sum(len(path.read_text().split()) for path in ROOT.glob("docs/*.md")) <= 6000
    index = (ROOT / "docs/reference/README.md").read_text()
    pages = {path.name for path in ROOT.glob("docs/reference/*.md")} - {"README.md"}
    assert set(re.findall(r"\(([\w-]+\.md)\)", index)) == pages


def test_every_name_of_the_last_release_is_still_offered():
    """test_surface.py holds the product to the second list."""
    released, offered = (
        set((ROOT / "tests/fixtures" / name).read_text().splitlines())
        for name in ("v0.2/surface.txt", "surface.txt")
    )
    assert released - offered == set()


def test_the_last_releases_examples_name_only_files_that_exist_or_have_an_upgrade_step():
    named = set(re.findall(r"(?<![\w/.-])(?:deploy|examples|tests)/[\w/.-]+", RELEASED.read_text()))
    steps = re.findall(r"`([\w/.-]+)`", (ROOT / "CHANGELOG.md").read_text())
    gone = [name for name in named if not (ROOT / name).exists()]
    assert gone
    assert [
        name
        for name in gone
        if not name.startswith(tuple(s for s in steps if re.search(r"/\w", s)))
    ] == []


@pytest.mark.slow
@pytest.mark.parametrize(("language", "block"), EXAMPLES)
def test_examples_run_against_a_real_server(language, block, real_server, tmp_path):
    if "curl " in block and not shutil.which("curl"):
        pytest.skip("curl is not installed")
    block = block.replace("localhost:8080", f"127.0.0.1:{real_server.port}")
    command = [sys.executable, "-c"] if language == "python" else ["bash", "-ec"]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        [*command, block.replace("curl ", "curl --fail ")],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, bool(done.stdout.strip())) == (0, True), done.stderr


@pytest.mark.parametrize("path", [*PAGES, RELEASED], ids=lambda path: path.name)
def test_links_commands_and_flags_exist(path):
    text = path.read_text()
    for target, _, anchor in (t.partition("#") for t in re.findall(r"\]\((?!http)([^)]+)\)", text)):
        linked = path.parent / target if target else path
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
    for name, rest in re.findall(
        r"(?:^|`|bin/)gpt2run ([a-z]+)( [^`\n#|]*)", text.replace("\\\n", ""), re.M
    ):
        if "--" in rest:
            params = main.get_command(None, name).params
            flags = {flag for p in params for flag in p.opts + p.secondary_opts}
            assert set(re.findall(r" (--[\w-]+)", rest)) <= flags | {"--help"}, rest


def test_every_error_code_and_metric_is_explained(tiny_server):
    operations = "".join(
        (ROOT / f"docs/reference/{n}.md").read_text() for n in ("errors", "monitoring")
    )
    metrics = re.findall(r"^# TYPE gpt2run_(\w+)", tiny_server.get("/metrics").text, re.M)
    assert [name for name in (*STATUSES, *metrics) if f"`{name}" not in operations] == []


@pytest.mark.parametrize("path", [*PAGES, *SCRIPTS], ids=lambda path: path.name)
def test_the_modules_and_source_files_that_are_named_exist(path):
    text = path.read_text()
    for name in re.findall(r"(?<![\w/.-])gpt2run(?:\.[a-z_]+){2,}(?::\w+)?", text):
        if not name.endswith(".local"):  # a host in a cluster
            assert pkgutil.resolve_name(name)
    for name in re.findall(r"`(\w+/[\w/]+\.(?:py|cc|h))`", text):
        assert (ROOT / name).exists() or (ROOT / "src/gpt2run" / name).exists(), name
