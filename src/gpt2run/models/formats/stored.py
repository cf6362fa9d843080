"""What the reader of each checkpoint format returns."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray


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
