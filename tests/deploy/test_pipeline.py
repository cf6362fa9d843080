"""The steps of cloudbuild.yaml, run here: a real conversion and server, and stand-in tools."""

import json
import os
import re
import shutil
import string

import pytest
import yaml

from gpt2run.cloud.deploy.gcloud import LEAST_VERSION
from gpt2run.models.bundle.reader import read_manifest
from tests.deploy import validators
from tests.deploy.fakes import Tools
from tests.deploy.gcloud import ROOT, command_problems
from tests.support.server import Server

BUILD = yaml.safe_load((ROOT / "cloudbuild.yaml").read_text())
STEPS = {step["id"]: step for step in BUILD["steps"]}
IMAGE = "us-central1-docker.pkg.dev/my-project/gpt2run/gpt2run:build-1"

pytestmark = pytest.mark.slow


class Workspace:
    def __init__(self, folder):
        self.folder, self.tools = folder, Tools(folder / "bin")
        shutil.copytree(ROOT / "deploy", folder / "deploy")
        shutil.copy(ROOT / "service.yaml", folder)
        smoke = "src/gpt2run/cloud/deploy"
        shutil.copytree(ROOT / smoke, folder / smoke)
        (folder / "model").mkdir()
        shutil.copy(ROOT / "model/README.md", folder / "model")

    def step(self, name, variables=None, **substitutions):
        values = BUILD["substitutions"] | {"PROJECT_ID": "my-project", "BUILD_ID": "build-1"}
        step = STEPS[name]
        assert step["entrypoint"] == "bash"
        pairs = (string.Template(pair).substitute(values | substitutions) for pair in step["env"])
        variables = dict(pair.split("=", 1) for pair in pairs) | (variables or {})
        return self.tools.run(*step["args"], cwd=self.folder, **variables)

    def steps(self, *names, **substitutions):
        for name in names:
            done = self.step(name, **substitutions)
            assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)


@pytest.fixture(scope="module")
def converted(tmp_path_factory, tiny_model):
    workspace = Workspace(tmp_path_factory.mktemp("workspace"))
    shutil.copytree(tiny_model, workspace.folder / "model/run1")
    workspace.steps("check", "model", _MODEL="model/")
    return workspace.folder / "build"


@pytest.fixture
def built(workspace, converted):
    shutil.copytree(converted, workspace.folder / "build")
    return workspace


@pytest.fixture(scope="module")
def server(converted):
    with Server(model=converted / "bundle", device="cpu", allowed_origins="*") as server:
        yield server


def test_nothing_is_pushed_or_deployed_before_it_is_tested():
    order = [name for name in STEPS if name in ("test", "build", "smoke", "push", "deploy")]
    assert order == ["test", "build", "smoke", "push", "deploy"]
    for name, step in STEPS.items():
        assert step["args"][:2] == ["deploy/cloudbuild.sh", name]
        assert not step.keys() & {"waitFor", "allowFailure", "allowExitCodes"}


@pytest.mark.parametrize(
    ("substitutions", "message"),
    [
        ({}, "_MODEL must be model/, gs://BUCKET/PATH or stock; got ''"),
        ({"_MODEL": "gpt2"}, "_MODEL must be"),
        ({"_MODEL": "$(touch made)"}, "got '$(touch made)'"),
        ({"_MODEL": "model/"}, "model/ holds no checkpoint"),
        ({"_MODEL": "stock", "_TARGET": "run"}, "_TARGET must be"),
        ({"_MODEL": "stock", "_TARGET": "gke", "_MANIFEST": "no.yaml"}, "names no file"),
        ({"_MODEL": "stock", "_SERVICE": "../x"}, "_SERVICE must be"),
        ({"_MODEL": "stock", "_MAX_INSTANCES": "a"}, "_MAX_INSTANCES must be"),
        ({"_MODEL": "stock", "_TARGET": "gke", "_FLAGS": "--public"}, "only be --drop-rules"),
    ],
)
def test_a_bad_request_fails_at_the_first_step(workspace, substitutions, message):
    done = workspace.step(next(iter(STEPS)), **substitutions)
    assert done.returncode == 1
    assert message in done.stderr


def test_a_checkpoint_without_its_weights_fails_the_build(workspace, tiny_model):
    shutil.copy(tiny_model / "config.json", workspace.folder / "model")
    done = workspace.step("model", _MODEL="model/")
    assert done.returncode == 1
    assert "expected a checkpoint" in done.stderr


def test_the_pushed_image_is_the_one_deployed_and_a_rebuild_keeps_its_limits(built, google):
    built.steps("build", "push", "apply")
    assert built.tools.calls("docker", "build")[0][-3:] == ["--tag", IMAGE, "."]
    assert built.tools.calls("docker", "push") == [["docker", "push", IMAGE]]
    assert built.tools.calls("kubectl") == []
    google.images[IMAGE] = {"GPT2RUN_MODEL": str(built.folder / "build/bundle")}
    for given in ({"_FLAGS": "--rate-limit=900/hour --max-length=7", "_MAX_INSTANCES": "1"}, {}):
        done = built.step("deploy", google.env, **given)
        assert done.returncode == 0, done.stderr
        assert (google.revision["--image"], google.revision["--max-instances"]) == (IMAGE, "1")
        assert google.revision["env"]["GPT2RUN_RATE_LIMIT"] == "900/hour"


def test_the_tools_have_the_gcloud_that_deploy_needs(workspace):
    workspace.tools.answer({"*gpt2run-tools*": "cat"})
    image = re.search(r"COPY --from=(\S+)", workspace.step("tools").stdout)[1]
    assert image == STEPS["apply"]["name"] and STEPS["deploy"]["name"] == "gpt2run-tools"
    assert int(re.search(r":(\d+)", image)[1]) >= LEAST_VERSION


def test_on_gke_no_build_drops_the_limits_that_a_live_image_has(built):
    built.tools.answer({"*gpt2run-baked*": "echo settings"})
    done = built.step("apply", _TARGET="gke")
    assert (done.returncode, built.tools.calls("kubectl", "apply")) == (1, [])
    assert "gpt2run has limits built into its image" in done.stderr


def test_a_linked_model_is_blamed_on_the_link(workspace, tiny_model):
    (workspace.folder / "model/run1").symlink_to(tiny_model)
    assert "does not follow links" in workspace.step("check", _MODEL="model/").stderr


def test_a_gpu_build_has_cuda_a_float16_bundle_and_the_chosen_manifest(workspace, tiny_model):
    shutil.copytree(tiny_model, workspace.folder / "model/run1")
    (workspace.folder / "model/run1/template.toml").write_text('banned = ["darn"]')
    (workspace.tools.folder / "python3").symlink_to("/bin/true")  # The check has its own test.
    choices = {"_TARGET": "gke", "_MANIFEST": "deploy/knative-mps.yaml", "_SERVICE": "poet"}
    workspace.steps("check", "model", "build", "deploy", "apply", _MODEL="model/", **choices)
    assert read_manifest(workspace.folder / "build/bundle").precision == "float16"
    assert "VARIANT=gpu" in workspace.tools.calls("docker", "build")[0]
    [apply] = workspace.tools.calls("kubectl", "apply")
    manifest = yaml.safe_load((workspace.folder / apply[-1]).read_text())
    spec = manifest["spec"]["template"]["spec"]
    assert (manifest["metadata"]["name"], spec["hostIPC"]) == ("poet", True)
    assert spec["containers"][0]["image"].endswith("/poet:build-1")
    assert validators.knative_problems(manifest) == []
    assert command_problems(*workspace.tools.calls("gcloud")) == []
    [source], [patch] = spec["containers"][0]["envFrom"], workspace.tools.calls("kubectl", "patch")
    assert patch[2] == f"configmap/{source['configMapRef']['name']}" == "configmap/poet-settings"
    with Server(model=tiny_model, env=json.loads(patch[-1])["data"], wait=False) as bare:
        assert bare.process.wait(400) == 1 and "left without its template" in bare.log


@pytest.mark.parametrize("same_model", [True, False])
def test_the_smoke_test_passes_only_this_builds_model(built, server, same_model):
    in_container = f'shift 6; python - {server.url} "$@"'
    built.tools.answer({"docker\\ run*": "echo box", "docker\\ exec*": in_container})
    if not same_model:
        (built.folder / "build/fingerprint").write_text("0" * 64)
    done = built.step("smoke")
    assert done.returncode == (0 if same_model else 1), done.stderr
    assert ("Generated: " in done.stdout) == same_model
    assert ("expected the fingerprint" in done.stderr) != same_model
    assert built.tools.calls("docker", "rm") == [["docker", "rm", "--force", "box"]]


def test_a_deployment_on_gke_that_runs_on_the_cpu_fails(built, server):
    done = built.step("apply", {"GATEWAY_PORT": str(server.port)}, _TARGET="gke")
    assert (done.returncode, built.tools.calls("kubectl", "patch")) == (1, [])
    assert "expected the device gpu, but the server reports cpu" in done.stderr


def test_an_image_without_a_model_says_so_and_never_serves_the_stock_one(workspace):
    out = workspace.folder / "app/model"
    assert workspace.tools.run(ROOT / "deploy/bake.sh", "cpu", "none", "-", out).returncode == 0
    with Server(cwd=out.parent, wait=False, env={"HF_HUB_OFFLINE": "1"}) as server:
        assert server.process.wait(400) == 1
        assert "no model is baked into this image; set GPT2RUN_MODEL" in server.log


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_the_upload_has_the_weights_and_what_the_steps_read_but_nothing_else(workspace):
    """gcloud reads .gcloudignore as git reads .gitignore, so git stands in for it."""
    wanted = ["model/run1/model-1.data-00000-of-00001", "model/run1.tar", "deploy/bake.sh"]
    wanted += ["Dockerfile", ".dockerignore", "service.yaml", "src/gpt2run/settings.py"]
    wanted += ["tests/conftest.py", "pyproject.toml", "requirements.txt", "requirements-dev.txt"]
    unwanted = [".venv/bin/python", ".env", "build/bundle/weights.bin", "src/__pycache__/a.pyc"]
    shutil.copy(ROOT / ".gcloudignore", workspace.folder / ".gitignore")
    script = 'git init -q . && git check-ignore "$@"'
    done = workspace.tools.run(
        "-c", script, "-", *wanted, *unwanted, cwd=workspace.folder, GIT_CONFIG_GLOBAL=os.devnull
    )
    assert done.stdout.split() == unwanted
