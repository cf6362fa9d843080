"""What the reader of each format returns, and the checked checkpoint that is made of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from gpt2run.models.shape import Floats, Shape
from gpt2run.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    dimensions: tuple[int, ...]
    load: Callable[[], NDArray[Any]]


@dataclass(frozen=True)
class StoredModel:
    tensors: dict[str, StoredTensor]  # by the names of `Shape.tensors`
    config: dict[str, Any]  # what hparams.json or config.json declares, if there is one
    config_file: Path
    label: str  # which weights these are, for the log
    folders: tuple[Path, ...] = ()  # of an export: where its side files are, the first winning


@dataclass(frozen=True)
class Checkpoint:
    shape: Shape
    vocabulary: Vocabulary
    read: Callable[[str], Floats]  # takes the names of `Shape.tensors`
    label: str
    files: dict[str, bytes] = field(default_factory=dict)  # further files for its bundle
