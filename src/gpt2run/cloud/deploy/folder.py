"""Writes the folder that `gcloud run deploy --source=.` builds.

gcloud passes no build arguments and follows no links, so the folder says everything itself.
"""

import re
import shutil
from collections.abc import Collection
from pathlib import Path

import tomlkit

import gpt2run
from gpt2run.errors import UserError
from gpt2run.host.decoding import decode_text
from gpt2run.settings import variable
from gpt2run.text.filenames import ITEMS_FILE, NAMED_BY, TEMPLATE_FILE
from gpt2run.text.template_file import files_of_template, named_files, template_paths_by_model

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
README, BUNDLES = "README.txt", "model/bundles"
_OWN = {
    _IGNORE_FILE,
    README,
    "Dockerfile",
    "requirements.txt",
    "deploy",
    "src",
    "model",
    ".DS_Store",
}


def write_folder(folder: Path, names: Collection[str], template: Path | None, gpu: bool) -> None:
    """All but the bundles, which belong in `BUNDLES`."""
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

    baked = {"model": ",".join(f"{name}=/app/{BUNDLES}/{name}" for name in names)}
    files = template_paths_by_model(template)
    for name in names:
        if file := files.get(name) or files.get(None):
            (folder / "model/templates").mkdir(parents=True, exist_ok=True)
            _copy_template(file, folder / "model/templates" / f"{name}.toml")
            baked["template"] = "/app/model/templates"

    text = (folder / "Dockerfile").read_text()
    for argument, value in (("VARIANT", "gpu" if gpu else "cpu"), ("MODEL", "prepared")):
        text = re.sub(rf"(?m)^ARG {argument}=.*$", f"ARG {argument}={value}", text)
    # A model's name is only letters, digits, dots and hyphens, so nothing here needs quoting.
    text += "".join(f"ENV {variable(name)}={value}\n" for name, value in baked.items())
    (folder / "Dockerfile").write_text(text, encoding="utf-8")


def _copy_template(source: Path, copy: Path) -> None:
    """The files that it names may be anywhere here, and are beside it in the image."""
    files = files_of_template(source)
    if not (named := named_files(files[TEMPLATE_FILE])):
        copy.write_bytes(files[TEMPLATE_FILE])
        return
    document = tomlkit.parse(decode_text(files[TEMPLATE_FILE]))
    for bundled_as, name in named.items():
        ending = Path(name).suffix if bundled_as == ITEMS_FILE else ""  # It gives the format.
        (beside := copy.with_name(f"{copy.stem}.{bundled_as}{ending}")).write_bytes(
            files[bundled_as]
        )
        *tables, key = NAMED_BY[bundled_as]
        (document[tables[0]] if tables else document)[key] = beside.name
    copy.write_text(document.as_string(), encoding="utf-8")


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
