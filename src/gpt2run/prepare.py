"""Makes a bundle from any source: converts it, measures int8's KL, and falls back to float32."""

import functools
import logging
import shutil
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from gpt2run.backend.device import usable_kernels
from gpt2run.backend.native.backend import NativeBackend
from gpt2run.backend.native.build import Kernels, NativeUnavailable, load_kernels
from gpt2run.backend.quality import KL_SEQUENCES, KL_TOKENS, measure_kl
from gpt2run.backend.reference import calibrate
from gpt2run.constraints.rules import vet_template
from gpt2run.errors import UserError
from gpt2run.host import machine
from gpt2run.host.folders import scratch_folder, staged
from gpt2run.models.bundle.reader import Bundle, BundleManifest, is_bundle
from gpt2run.models.bundle.tensors import as_checkpoint
from gpt2run.models.bundle.writer import (
    add_file,
    require_replaceable,
    rewrite_bundle,
    write_bundle,
    write_manifest,
)
from gpt2run.models.cache import Conversion, was_converted
from gpt2run.models.filenames import step_of
from gpt2run.models.formats.stored import Checkpoint
from gpt2run.models.memory import MemoryBudget, conversion_bytes
from gpt2run.models.precision import Precision, choose_precision, traits, warn_of_harm
from gpt2run.models.read_model import read_model
from gpt2run.models.rule_files import (
    bundled_rule_files,
    read_rule_files,
    template_among,
)
from gpt2run.models.sources import resolve
from gpt2run.models.sources.hub import repository_of
from gpt2run.text.filenames import CORPUS_FILE, TEMPLATE_FILE
from gpt2run.text.template import Template

if TYPE_CHECKING:
    from gpt2run.settings import Settings

log = logging.getLogger(__name__)


def prepare(
    source: str,
    out: Path,
    settings: "Settings",
    gpu: bool = False,
    index: Callable[[Template | None], bytes] | None = None,
) -> BundleManifest:
    """A bundle may be for another machine, so what this one has plays no part in `auto`.

    `index` is given the model's template, and returns the hashes of its training text.
    """
    with staged(out, require_replaceable) as stage:
        manifest = _write(source, stage, settings, gpu, index)
        if not settings.template:  # That would take the place of the model's own.
            with closing(Bundle(stage)) as bundle:
                vet_template(source, bundle, {})
    return manifest


def _write(
    source: str,
    stage: Path,
    settings: "Settings",
    gpu: bool,
    index: Callable[[Template | None], bytes] | None,
) -> BundleManifest:
    precision = choose_precision(settings.precision, gpu)
    with scratch_folder(settings.cache_dir) as scratch:
        path = resolve.fetch(source, scratch)
        model = read_model(path, scratch)
        rules = _rules_of(model)
        if index:
            rules[CORPUS_FILE] = index(template_among(rules, source))
        if not isinstance(model, Bundle):
            label = _describe(path, model)
        elif model.precision == "float32" and settings.precision not in ("auto", "float32"):
            label, model = model.manifest.source, as_checkpoint(model)
        else:
            model.require_precision(settings.precision)
            for name in model.manifest.file_names:
                shutil.copyfile(model.folder / name, stage / name)
            manifest = model.manifest
            for name, data in rules.items():
                manifest = add_file(stage, manifest, name, data)
            return manifest
        model = replace(model, files=model.files | rules)
        kernels = _kernels_to_measure_with(settings) if traits(precision).kernels else None
        return _convert(model, stage, precision, label, kernels, settings)


def prepare_for_serving(
    source: str,
    settings: "Settings",
    gpu: bool,
    budget: MemoryBudget,
    cache: Path,
    scratch: Path,
) -> Path:
    """The folder of the source's bundle, in `cache` or `scratch`. The runner's child calls this."""

    def check_room(size: int) -> None:
        if machine.on_cloud_run():
            budget.require(size, f"on Cloud Run files live in memory, so {source}")

    @functools.cache
    def target() -> tuple[Precision, Kernels | None]:
        """It may compile the kernels, which a model that is refused should not wait for."""
        kernels = functools.cache(lambda: usable_kernels(settings, log.debug))
        precision = choose_precision(settings.precision, gpu, has_kernels=kernels)
        return precision, kernels() if traits(precision).kernels else None

    path = resolve.fetch(source, scratch, check_room)
    if is_bundle(path):
        return path
    # The files' state is taken before they are read, so that a change meanwhile is noticed later.
    conversion = None if resolve.in_bucket(source) else Conversion(cache, path)
    if conversion and was_converted(cache, path):
        precision, _ = target()
        if conversion.open(precision, settings.precision):
            return conversion.path(precision)
    model = read_model(path, scratch)
    if isinstance(model, Bundle):  # it came in an archive
        return model.folder
    (precision, kernels), folder, earlier = target(), scratch / "bundle", None
    if conversion:
        conversion.clear(precision)
        folder = conversion.path(precision)
        earlier = conversion.with_same_weights(precision, settings.precision)
    if earlier:
        with closing(earlier), staged(folder, require_replaceable) as stage:
            rewrite_bundle(stage, earlier, model)
        shutil.rmtree(earlier.folder, ignore_errors=True)
        return folder
    needed = machine.anonymous_memory() + conversion_bytes(model.shape)
    budget.require(needed, "converting the model", "serve a prepared bundle, or ")
    with staged(folder, require_replaceable) as stage:
        _convert(model, stage, precision, _describe(path, model), kernels, settings)
    return folder


def _kernels_to_measure_with(settings: "Settings") -> Kernels | None:
    try:
        return load_kernels(settings.cache_dir, settings.kernels)
    except NativeUnavailable as reason:
        if settings.precision == "auto":
            raise UserError(
                f"cannot measure whether int8 would harm this model, because {reason}. Give "
                "--precision int8 to accept it unmeasured, or --precision float32."
            ) from None
        log.warning("int8's quality on this model goes unmeasured, because %s", reason)
        return None


def _rules_of(model: Checkpoint | Bundle) -> dict[str, bytes]:
    """A template that was put into a bundle's folder afterwards counts too."""
    if not isinstance(model, Bundle):
        return dict(model.files)
    listed = model.manifest.files
    added = {} if TEMPLATE_FILE in listed else read_rule_files(model.folder)
    return added | bundled_rule_files(model.folder, listed)


def _convert(
    checkpoint: Checkpoint,
    folder: Path,
    precision: Precision,
    label: str,
    kernels: Kernels | None,
    settings: "Settings",
) -> BundleManifest:
    """Without kernels, int8's KL goes unmeasured."""
    calibration = None if precision == "float32" else calibrate(checkpoint)
    manifest = write_bundle(folder, checkpoint, precision, calibration, label)
    if not kernels:
        return manifest
    threads = settings.threads or machine.default_threads()
    n_ctx = min(KL_TOKENS, checkpoint.shape.n_ctx)
    with closing(NativeBackend(Bundle(folder), KL_SEQUENCES, kernels, threads, n_ctx)) as backend:
        kl = measure_kl(checkpoint, backend)
    if choose_precision(settings.precision, False, "int8", kl) == "float32":
        warn_of_harm(kl)
        return write_bundle(folder, checkpoint, "float32", None, label)
    manifest = msgspec.structs.replace(manifest, kl=kl)
    write_manifest(folder, manifest)
    return manifest


def _describe(path: Path, checkpoint: Checkpoint) -> str:
    """`run1 (model-1000)`. A folder in the hub's cache goes by its repository's name."""
    path = (path.parent if step_of(path.name) else path).absolute()
    return f"{repository_of(path) or path.name} ({checkpoint.label})"
