"""The converted models in the cache folder, each under the state of the files it was made from."""

import hashlib
import os
import shutil
from pathlib import Path

from gpt2run.errors import UserError
from gpt2run.models.bundle.reader import Bundle
from gpt2run.models.filenames import AITEXTGEN_FILES, is_only_text, step_of
from gpt2run.models.precision import Precision, Wanted, choose_precision
from gpt2run.models.rule_files import template_paths
from gpt2run.models.sources.local import adapter_base, visible

# Raise this whenever the same files convert to another result, so that an upgrade converts again.
CONVERTER_VERSION = 7


class Conversion:
    """The places in `folder` for one source as its files are now, one for each precision."""

    def __init__(self, folder: Path, source: Path) -> None:
        self._folder, self._key = folder, _key(source)
        weights, texts = _files(source)
        self._same_weights = f"{self._key}-v{CONVERTER_VERSION}-{_stamp(weights)}"
        self._version = f"{self._same_weights}-{_stamp(texts)}"

    def path(self, precision: Precision) -> Path:
        return self._folder / f"{self._version}-{precision}"

    def open(self, precision: Precision, wanted: Wanted) -> Bundle | None:
        """None if it is absent, damaged, of a later format, or not what would be made now."""
        return _open(self.path(precision), precision, wanted)

    def with_same_weights(self, precision: Precision, wanted: Wanted) -> Bundle | None:
        """One that was made before the model's template was edited."""
        others = self._folder.glob(f"{self._same_weights}-*-{precision}")
        found = (_open(each, precision, wanted) for each in others if each != self.path(precision))
        return next(filter(None, found), None)

    def clear(self, precision: Precision) -> None:
        """Removes what is there, and every conversion of the source's earlier weights."""
        for other in self._folder.glob(f"{self._key}-*"):
            if other == self.path(precision) or not other.name.startswith(self._same_weights):
                shutil.rmtree(other, ignore_errors=True)


def was_converted(folder: Path, source: Path) -> bool:
    """In any state, and towards any precision."""
    return any(folder.glob(f"{_key(source)}-*"))


def _open(path: Path, precision: Precision, wanted: Wanted) -> Bundle | None:
    try:
        bundle = Bundle(path, written_here=True)
    except UserError:
        return None
    stored, kl = bundle.precision, bundle.manifest.kl
    if stored == choose_precision(wanted, precision == "float16", stored, kl):
        return bundle
    bundle.close()
    return None


def _key(source: Path) -> str:
    return hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:16]


def _files(path: Path) -> tuple[list[Path], list[Path]]:
    """Those that the source's weights and tokens may be read from, and all the others."""
    if not (path.is_dir() or step_of(path.name)):
        return [path], []
    folder = path if path.is_dir() else path.parent
    files, rules = visible(folder), template_paths(folder)
    if path.is_dir():
        files += [path.absolute().parent / name for name in AITEXTGEN_FILES]
    if isinstance(base := adapter_base(folder), Path):
        files += visible(base)
    weights = [file for file in files if not (file in rules or is_only_text(file.name))]
    return weights, [file for file in [*files, *rules] if file not in weights]


def _stamp(files: list[Path]) -> str:
    """Changes whenever one of them does."""
    states = [(f.name, f.stat()) for f in files if f.is_file()]
    facts = [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in states]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
