"""Every gcloud command and every setting that the project shows its users exists."""

import ast
import re
from dataclasses import replace

import pytest
import yaml

from gpt2run.cloud.deploy.bill import summary
from gpt2run.cloud.market.market import load_market
from gpt2run.cloud.service import presets
from gpt2run.settings import PUBLIC_LENGTH, PUBLIC_LIMITS, variable
from tests.deploy.gcloud import ROOT, command_problems, commands_in, commands_in_markdown
from tests.deploy.validators import settings_problems

FOLDERS = [f for f in ROOT.iterdir() if f.is_dir() and f.name[0] != "." and f.name != "build"]
PAGES = sorted([*ROOT.glob("*.md"), *(page for folder in FOLDERS for page in folder.rglob("*.md"))])
SHIPPED = sorted(
    {
        *PAGES,
        ROOT / "Dockerfile",
        *ROOT.glob("*.yaml"),
        *filter(lambda f: f.is_file(), ROOT.glob("deploy/*")),
    }
)


def name(path):
    return str(path.relative_to(ROOT))


def variables_set_by(dockerfile):
    lines = dockerfile.read_text().replace("\\\n", " ").replace("${VARIANT}", "gpu").splitlines()
    words = [word for line in lines if line.startswith("ENV ") for word in line.split()[1:]]
    return dict(word.split("=", 1) for word in words)


@pytest.mark.parametrize("path", SHIPPED, ids=name)
def test_every_variable_is_a_setting(path):
    named = re.findall(r"\bGPT2RUN_(?!TEST_)[A-Z0-9_]+", path.read_text())
    assert settings_problems(dict.fromkeys(named)) == []


def test_the_server_accepts_what_the_image_sets():
    variables = variables_set_by(ROOT / "Dockerfile")
    assert any(each.startswith("GPT2RUN_") for each in variables)
    assert settings_problems(variables) == []


def test_every_gcloud_command_in_the_docs_exists():
    commands = [words for page in PAGES for words in commands_in_markdown(page.read_text())]
    assert len(commands) > 10
    assert [problem for words in commands for problem in command_problems(words)] == []


def test_every_gcloud_command_that_a_message_suggests_exists():
    trees = [ast.parse(file.read_text()) for file in ROOT.glob("src/**/*.py")]
    texts = [n.value for t in trees for n in ast.walk(t) if isinstance(n, ast.Constant)]
    pattern = r"(?:: |`)(gcloud [a-z][\w =-]*)"
    commands = [c.split() for text in texts for c in re.findall(pattern, str(text))]
    assert commands
    assert [problem for words in commands for problem in command_problems(words)] == []


def test_documented_builds_use_declared_substitutions():
    declared = yaml.safe_load((ROOT / "cloudbuild.yaml").read_text())["substitutions"]
    commands = [words for page in PAGES for words in commands_in_markdown(page.read_text())]
    builds = [words for words in commands if "submit" in words[:4] and words[4:]]
    assert builds
    for words in builds:
        assert words[1] == "beta", "only the beta command shows logs that go to Cloud Logging alone"
        used = set(re.findall(r"\b(_[A-Z_]+)=", " ".join(words)))
        assert "_MODEL" in used
        assert used <= declared.keys()
    page = (ROOT / "docs/reference/cloud-run.md").read_text()
    assert [each for each in declared if f"`{each}`" not in page] == []


def test_the_documented_limits_are_the_ones_that_a_public_service_gets():
    page = (ROOT / "docs/reference/cloud-run.md").read_text()
    shown = dict(re.findall(r"^\| `(GPT2RUN_\w+)` \| `(.*?)`", page, re.MULTILINE))
    limits = PUBLIC_LIMITS | {"max_length": PUBLIC_LENGTH}
    assert shown == {variable(name): str(value) for name, value in limits.items()}


def test_the_documented_bills_are_the_ones_that_deploy_shows():
    page = (ROOT / "docs/reference/cloud-run.md").read_text()
    for billing in ("request", "instance"):
        service = replace(presets.CPU_124M, billing=billing, max_instances=1)
        assert dict(summary(service, load_market()))["At worst"].split()[0] in page


def test_the_example_in_cloudbuild_yaml_exists():
    [command] = commands_in((ROOT / "cloudbuild.yaml").read_text().partition("\nsubstitutions:")[0])
    assert command_problems(command) == []
