"""Downloads one model from Cloud Storage: whole and checked, or not at all."""

import json
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from gpt2run.console.wording import excerpt
from gpt2run.errors import UserError
from gpt2run.host.decoding import NotText, decode_text
from gpt2run.models.bundle.reader import names_listed_in
from gpt2run.models.filenames import (
    ADAPTER_FILES,
    AITEXTGEN_FILES,
    MANIFEST,
    TOKEN_FILES,
    WEIGHT_FILES,
    is_archive,
    marks_a_model,
    step_of,
)
from gpt2run.models.formats.architectures import require_supported
from gpt2run.models.formats.tf_checkpoint import by_preference, pointed_step
from gpt2run.models.rule_files import TEMPLATE_NAMES
from gpt2run.models.sources.bucket import Bucket, Object, as_folder, is_visible
from gpt2run.models.sources.search import only_model
from gpt2run.text.filenames import CORPUS_FILE, TEMPLATE_FILE
from gpt2run.text.template_file import named_files

# Sizes, tokenizers, chat templates and pointers. Anything larger with such a name is training data.
MOST_SIDE_FILE_BYTES = 32 * 2**20
_SIDE_FILE = re.compile(r"checkpoint|.*\.(json|bpe|jinja)|.*merges\.txt", re.DOTALL)


def download(url: str, folder: Path, check_room: Callable[[int], None]) -> Path:
    """The model at `url` inside the new `folder`: a folder, an archive or a named step's index.

    Only what loading reads is fetched, since on Cloud Run files take memory.
    """
    bucket, name = Bucket.at(url)
    objects, step = _choose(bucket, name, url)
    above = _tokenizer_above(bucket, objects)
    for each in objects + above:
        if each.encoding == "gzip":
            raise UserError(
                f"{bucket.url(each.name)} is stored with Content-Encoding gzip, so its size is "
                "unknown; upload it again without compression"
            )
    check_room(sum(each.size for each in objects + above))
    # The model keeps its folder's name, which /ready reports. No other part of a name is a path.
    own_name = objects[0].folder[:-1].rpartition("/")[2]
    inner = own_name if is_visible(own_name) else bucket.name
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        stage = Path(tempfile.mkdtemp(prefix=".download-", dir=folder.parent))
        try:
            (stage / inner).mkdir()
            bucket.fetch(objects, stage / inner, f"Downloading {url}")
            if above:
                bucket.fetch(above, stage, "Downloading its tokenizer")
            stage.rename(folder)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
    except OSError as error:
        raise UserError(f"cannot write {url} into {folder}: {error.strerror}") from None
    if is_archive(objects[0].file):
        return folder / inner / objects[0].file
    return folder / inner / f"{step}.index" if step else folder / inner


def _choose(bucket: Bucket, name: str, url: str) -> tuple[list[Object], str | None]:
    """The objects to fetch, all in one folder, and the step if the URL names one."""
    if named := bucket.find(name):
        if is_archive(named.file):
            return [named], None
        if not marks_a_model(named.file):
            raise UserError(f"{url} is not an archive or a model's weights; name its folder")
    elif below := bucket.listing(as_folder(name))[0]:
        return _needed(bucket, _only_model(below, as_folder(name), url), None), None
    elif not (named := bucket.find(f"{name}.index")):
        raise UserError(f"there is no object or folder {url}; check it with: gcloud storage ls")
    step = step_of(named.file)
    beside = [each for each in bucket.listing(named.folder, "/")[0] if is_visible(each.file)]
    return _needed(bucket, beside, step), step


def _only_model(objects: list[Object], prefix: str, url: str) -> list[Object]:
    """The objects of the model's own folder, or its archive."""
    named = {each.name.removeprefix(prefix): each for each in objects}
    visible = {name: each for name, each in named.items() if is_visible(name)}
    found = only_model(url, visible)
    if found in visible and is_archive(visible[found].file):
        return [visible[found]]
    return [each for name, each in visible.items() if name.rpartition("/")[0] == found]


def _needed(bucket: Bucket, objects: list[Object], step: str | None) -> list[Object]:
    """One copy of the weights and the small files, without logs, graphs or optimiser state."""
    files = {each.file: each for each in objects}
    if not any(map(marks_a_model, files)):
        return objects  # an archive
    if MANIFEST in files and not step:
        listed = names_listed_in(bucket.read(files[MANIFEST], MOST_SIDE_FILE_BYTES))
        beside = [] if TEMPLATE_FILE in listed else _rules(bucket, files)
        return [files[n] for n in listed if n in files] + [
            o for o in beside if o.file not in listed
        ]
    side = [o for o in objects if _SIDE_FILE.fullmatch(o.file) and o.size <= MOST_SIDE_FILE_BYTES]
    side += [each for each in _rules(bucket, files) if each not in side]
    if step or not files.keys() & {*WEIGHT_FILES, *ADAPTER_FILES}:
        steps = [step] if step else _likely_steps(bucket, files)
        return side + [each for each in objects if step_of(each.file) in steps]
    side += [files[name] for name in ADAPTER_FILES if name in files][:1]
    if not (first := next((name for name in WEIGHT_FILES if name in files), None)):
        return side
    if config := files.get("config.json"):
        _require_supported(bucket, config)
    stem, _, suffix = first.removesuffix(".index.json").partition(".")
    pattern = rf"{stem}-.*\.{suffix}" if first.endswith(".json") else re.escape(first)
    return side + [each for each in objects if re.fullmatch(pattern, each.file)]


def _require_supported(bucket: Bucket, file: Object) -> None:
    """Before the weights are fetched. A file that is broken is explained when it is loaded."""
    with suppress(NotText, json.JSONDecodeError, RecursionError):
        if isinstance(config := json.loads(decode_text(bucket.read(file, 2**20))), dict):
            require_supported(config, bucket.url(file.name))


def _rules(bucket: Bucket, files: dict[str, Object]) -> list[Object]:
    """The template, the files that it names, and the hashes of the training text."""
    found = [files[name] for name in TEMPLATE_NAMES if name in files]
    template = bucket.read(found[0], MOST_SIDE_FILE_BYTES) if found else b""
    for name in named_files(template).values():
        if not (named := files.get(name.removeprefix("./"))):
            raise UserError(
                f"{bucket.url(found[0].name)} names {excerpt(name)}, which is not beside it; "
                "upload that file into the same folder, and give only its name"
            )
        found.append(named)
    return found + [files[name] for name in (CORPUS_FILE,) if name in files]


def _tokenizer_above(bucket: Bucket, objects: list[Object]) -> list[Object]:
    """aitextgen's files in the folder above an export that has no tokenizer of its own."""
    names, folder = {each.file for each in objects}, objects[0].folder
    if not folder or names.isdisjoint(WEIGHT_FILES) or names & {*TOKEN_FILES, *AITEXTGEN_FILES}:
        return []
    above = as_folder(folder[:-1].rpartition("/")[0])
    try:
        return [each for name in AITEXTGEN_FILES if (each := bucket.find(above + name))]
    except UserError:  # access may end at the model's folder; loading says if one was needed
        return []


def _likely_steps(bucket: Bucket, files: dict[str, Object]) -> list[str]:
    """The step that a disk's reader takes. If that is smaller than another, it may be damaged, so
    the next one of full size comes too, for the reader to check and suggest."""
    sizes: Counter[str] = Counter()
    for name, each in files.items():
        if step := step_of(name):
            sizes[step] += each.size
    pointed = None
    if len(sizes) > 1 and (pointer := files.get("checkpoint")):
        with suppress(NotText):
            pointed = pointed_step(decode_text(bucket.read(pointer, 2**16)))
    steps = by_preference(sizes, pointed)
    return [steps[0], max(steps, key=lambda step: sizes[step])]
