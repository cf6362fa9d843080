"""`make check-install`: a wheel, the sdist and a git URL each install elsewhere and serve.

The git URL installs what has been committed.
"""

import subprocess
import sys

import pytest

from tests.support.server import ROOT, Server

UV = [sys.executable, "-m", "uv", "--quiet"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    out = tmp_path_factory.mktemp("dist")
    subprocess.run([*UV, "build", "--out-dir", out, ROOT], check=True)
    return {
        "wheel": next(out.glob("*.whl")),
        "sdist": next(out.glob("*.tar.gz")),
        "git": f"git+{ROOT.as_uri()}",
    }


@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_an_install_serves_int8_and_the_page_and_plans(form, built, tiny_model, tmp_path):
    subprocess.run([*UV, "venv", "--python", sys.executable, tmp_path / "env"], check=True)
    subprocess.run([*UV, "pip", "install", "--python", tmp_path / "env", built[form]], check=True)
    command, outside = tmp_path / "env" / "bin" / "gpt2run", {"PYTHONPATH": ""}
    with Server(
        [command, "serve"], tmp_path, outside, model=tiny_model, cache_dir=tmp_path / "cache"
    ) as server:
        assert server.get("/ready").json()["precision"] == "int8"
        assert server.generate(length=3)["usage"]["completion_tokens"] == 3
        assert "<form" in server.get("/ui").text
        assert server.runner.cmdline()[0].startswith(str(tmp_path))
    arguments = ["plan", "--model", "345M", "--rps", "2", "--tokens", "100", "--p95", "10"]
    planned = subprocess.run([command, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert (planned.returncode, planned.stdout.startswith("Use ")) == (0, True), planned.stderr
