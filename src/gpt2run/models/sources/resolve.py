"""From what the user typed to the one model on the local disk that it means."""

import hashlib
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gpt2run.errors import UserError
from gpt2run.host.folders import expand_home, scratch_folder
from gpt2run.models.bundle.reader import is_bundle
from gpt2run.models.files import is_litter
from gpt2run.models.formats.tf_checkpoint import step_of
from gpt2run.models.formats.transformers_export import WEIGHT_FILES
from gpt2run.models.sources import hub
from gpt2run.models.sources.archive import is_archive, unpack

log = logging.getLogger(__name__)

DROP_FOLDER = Path("model")
DEEPEST_LEVEL = 8
MOST_FOLDERS = 5000


def default_source() -> str:
    """Anything at all in `model/` is the user's model: a broken one must not become the stock."""
    if DROP_FOLDER.is_dir() and any(f.name != "README.md" for f in _visible(DROP_FOLDER)):
        return str(DROP_FOLDER)
    log.info("%s/ holds no checkpoint; using the stock %s", DROP_FOLDER, hub.STOCK_MODEL)
    return hub.STOCK_MODEL


@contextmanager
def fetched(
    source: str, cache_dir: Path, check_room: Callable[[int], None] = lambda size: None
) -> Iterator[Path]:
    """`fetch`, for any source. A download from Cloud Storage goes when the block ends."""
    if not source.startswith("gs://"):
        yield fetch(source)
        return
    from gpt2run.models.sources import gcs

    with scratch_folder(cache_dir) as scratch:
        name = source.rstrip("/").rpartition("/")[2].strip(".") or "model"
        yield fetch(str(gcs.download(source, scratch / name, check_room)))


def models_in(place: str) -> dict[str, str]:
    """The sources in a folder or a gs:// prefix, by name. None of them is opened."""
    if place.startswith("gs://"):
        from gpt2run.models.sources import gcs

        found = {name: f"{place.rstrip('/')}/{name}/" for name in sorted(gcs.list_folders(place))}
    else:
        try:
            found = {f.name: str(f) for f in _visible(expand_home(place)) if f.is_dir()}
        except OSError as error:
            raise UserError(f"cannot list the models in {place}: {error.strerror}") from None
    if not found:
        raise UserError(f"{place}: expected a folder for each model, found none")
    return found


def fetch(source: str, download: bool = True) -> Path:
    """The source's model as a local folder or archive, or a file of the one step that it names.

    Without `download`, it only raises what it can without the hub.
    """
    path = expand_home(source)
    try:
        if path.is_dir():
            return _find(path)
        if path.is_file():
            inside_a_model = _holds_model(path.parent) and not is_archive(path.name)
            return path.parent if inside_a_model and not step_of(path.name) else path
        if (index := Path(f"{path}.index")).is_file():
            return index
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from None
    a_mistyped_path = len(path.parts) > 1 and Path(path.parts[0]).is_dir()
    if a_mistyped_path or is_archive(path.name) or not hub.looks_like_hub_name(source):
        raise UserError(f"there is no file or folder {path.absolute()}")
    return hub.download_model(source) if download else path


def unpacked(path: Path, scratch: Path) -> Path:
    """What `fetch` gave, with an archive replaced by the model in it."""
    if path.is_dir() or step_of(path.name):
        return path
    folder = scratch / path.name
    unpack(path, folder)
    found = _find(folder)
    if not found.is_dir():
        raise UserError(f"{path} holds another archive, {found.name}; unpack it and name that one")
    return found


def stamp(path: Path) -> str:
    """Changes whenever the files of what `fetch` gave do."""
    folder = path if path.is_dir() else path.parent
    files = _visible(folder) if path.is_dir() or step_of(path.name) else [path]
    states = [(f.name, f.stat()) for f in files if f.is_file()]
    facts = [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in states]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]


def _find(top: Path) -> Path:
    models, archives = [], []
    for count, folder in enumerate(_walk(top, DEEPEST_LEVEL)):
        if count > MOST_FOLDERS:
            raise UserError(f"{top} has over {MOST_FOLDERS} folders; name the one with the model")
        if _holds_model(folder):
            models.append(folder)
        archives += [file for file in _visible(folder) if is_archive(file.name) and file.is_file()]
    found = models or archives
    if len(found) > 1:
        listing = "".join(f"\n  {path.relative_to(top)}" for path in found[:20])
        raise UserError(f"{top} holds {len(found)} models; name one of them:{listing}")
    if not found:
        names = ", ".join(file.name for file in _visible(top)[:8]) or "nothing"
        raise UserError(
            f"{top}: expected a checkpoint (model-*.index and .data files, model.safetensors or "
            f"pytorch_model.bin) or a bundle, found {names}"
        )
    return found[0]


def _walk(folder: Path, levels: int) -> Iterator[Path]:
    """Stops at a model: a trainer's output keeps its earlier steps in folders below it."""
    yield folder
    if levels and not _holds_model(folder):
        for child in _visible(folder):
            if child.is_dir():
                yield from _walk(child, levels - 1)


def _holds_model(folder: Path) -> bool:
    return is_bundle(folder) or any(
        file.name in WEIGHT_FILES or step_of(file.name) for file in _visible(folder)
    )


def _visible(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if not is_litter(file.name))
