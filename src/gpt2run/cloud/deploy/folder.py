"""Writes the folder that `gcloud run deploy --source=.` builds.

gcloud passes no build arguments and follows no links, so the folder says everything itself.
"""

import re
import shutil
from pathlib import Path

import gpt2run
from gpt2run.errors import UserError
from gpt2run.models.bundle.reader import BundleManifest
from gpt2run.prepare import prepare
from gpt2run.settings import Settings, variable
from gpt2run.text.template import template_files

PACKAGE = Path(gpt2run.__file__).parent
# The wheel has these in image/ beside this file, and a checkout at its top.
IMAGE_FILES = (
    "Dockerfile",
    "requirements.txt",
    "deploy/bake.sh",
    "deploy/check_cuda.py",
    "deploy/requirements-cuda.txt",
    "deploy/slim.sh",
)
# Without this file, gcloud would leave out whatever a .gitignore lists.
_IGNORE_FILE, _IGNORE_TEXT = ".gcloudignore", "# Written by gpt2run deploy.\n.git\n"
_OWN = {_IGNORE_FILE, "Dockerfile", "requirements.txt", "deploy", "src", "model", ".DS_Store"}


def write_folder(
    folder: Path, sources: dict[str, str], settings: Settings, gpu: bool
) -> dict[str, BundleManifest]:
    """Prepares each source into the folder, and returns the manifests by name."""
    top = Path(__file__).with_name("image")
    top = top if top.is_dir() else PACKAGE.parents[1]
    if not (top / "Dockerfile").is_file():
        raise UserError("this copy of gpt2run has no Dockerfile; install it with pip to deploy")
    (folder / "deploy").mkdir()
    for name in IMAGE_FILES:
        shutil.copyfile(top / name, folder / name)
    (folder / _IGNORE_FILE).write_text(_IGNORE_TEXT)
    litter = shutil.ignore_patterns("__pycache__", "image")
    shutil.copytree(PACKAGE, folder / "src/gpt2run", ignore=litter, copy_function=shutil.copyfile)

    manifests = {
        name: prepare(source, folder / "model/bundles" / name, settings, gpu)
        for name, source in sources.items()
    }
    baked = {"model": ",".join(f"{name}=/app/model/bundles/{name}" for name in sources)}
    files = template_files(settings.template)
    for name in sources:
        if file := files.get(name) or files.get(None):
            (folder / "model/templates").mkdir(exist_ok=True)
            shutil.copyfile(file, folder / "model/templates" / f"{name}.toml")
            baked["template"] = "/app/model/templates"

    text = (folder / "Dockerfile").read_text()
    for argument, value in (("VARIANT", "gpu" if gpu else "cpu"), ("MODEL", "prepared")):
        text = re.sub(rf"(?m)^ARG {argument}=.*$", f"ARG {argument}={value}", text)
    # A model's name is only letters, digits, dots and hyphens, so nothing here needs quoting.
    text += "".join(f"ENV {variable(name)}={value}\n" for name, value in baked.items())
    (folder / "Dockerfile").write_text(text, encoding="utf-8")
    return manifests


def require_replaceable(out: Path) -> None:
    """Only nothing, an empty folder or an earlier such folder may stand where one is written."""
    if not out.exists():
        return
    if out.is_dir():
        marker = out / _IGNORE_FILE
        ours = marker.is_file() and marker.read_bytes() == _IGNORE_TEXT.encode()
        if {file.name for file in out.iterdir()} <= (_OWN if ours else {".DS_Store"}):
            return
    raise UserError(f"{out} is not empty, so it was left alone. Name a new folder.")
