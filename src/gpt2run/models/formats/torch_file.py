"""Reads `pytorch_model.bin` without PyTorch, and without running anything that the file names.

The file is a pickle. Here each name that a state dict needs maps to a plain record, and any other
name is refused. Both the zip form (PyTorch 1.6 onwards) and the older stream form are read.
"""

import functools
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gpt2run.console.wording import excerpt
from gpt2run.errors import UserError
from gpt2run.models.formats.stored import StoredTensor
from gpt2run.models.text_files import broken

_EXPECTED = "a PyTorch state dict"
_STREAM_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": np.dtype(ml_dtypes.bfloat16).name,
    "DoubleStorage": "float64",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
}


class _View(NamedTuple):
    storage: tuple[str, str]  # key, dtype
    offset: int
    dimensions: tuple[int, ...]
    strides: tuple[int, ...]


class _WeightsOnly(pickle.Unpickler):
    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file)
        self._path = path
        self.storages: dict[str, str] = {}  # key to dtype

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, sizes, strides, *_: _View(
                storage, int(offset), tuple(map(int, sizes)), tuple(map(int, strides))
            )
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda view, *_: view
        if module == "torch" and name in _STORAGE_TYPES:
            return _STORAGE_TYPES[name]
        raise UserError(
            f"{self._path}: expected only tensors, found a call to {excerpt(f'{module}.{name}')}, "
            "and gpt2run runs no code from a file. Save the model with `save_pretrained`."
        )

    def persistent_load(self, reference: Any) -> tuple[str, str]:
        _, dtype, key = reference[:3]
        if dtype not in _STORAGE_TYPES.values():
            raise ValueError("an unknown type of storage")
        self.storages[str(key)] = dtype
        return str(key), dtype


def read_torch_file(path: Path) -> dict[str, StoredTensor]:
    return read_torch_record(path, None)[0]


def read_torch_record(path: Path, key: str | None) -> tuple[dict[str, StoredTensor], Any]:
    """The tensors under `key`, or at the top, and the whole of what was saved."""
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"PK"
        state, read = _open_zip(path) if zipped else _open_stream(path)
        if key and not isinstance(state.get(key), dict):
            raise broken(path, f"a state dict under {key!r}", f"the keys {excerpt(list(state))}")
        named = state[key] if key else state
        views = {str(name): view for name, view in named.items() if isinstance(view, _View)}
    except UserError:
        raise
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise broken(path, _EXPECTED, f"a file that is cut off or damaged ({error})") from None

    def load(view: _View) -> NDArray[Any]:
        try:
            key, dtype = view.storage
            size = np.dtype(dtype).itemsize
            # The constructor refuses a view that reaches outside the bytes.
            strides = [stride * size for stride in view.strides]
            return np.ndarray(view.dimensions, dtype, read(key), view.offset * size, strides)
        except (ValueError, TypeError, KeyError, OSError, zipfile.BadZipFile) as error:
            raise broken(path, _EXPECTED, f"a damaged tensor ({error})") from None

    return {
        name: StoredTensor(path, view.dimensions, functools.partial(load, view))
        for name, view in views.items()
    }, state


def _open_zip(path: Path) -> tuple[Any, Callable[[str], bytes]]:
    archive = zipfile.ZipFile(path)
    if sum(member.file_size for member in archive.infolist()) > 4 * path.stat().st_size:
        raise ValueError("it expands to more than four times its size")
    top = archive.namelist()[0].split("/")[0]
    with archive.open(f"{top}/data.pkl") as file:
        return _WeightsOnly(file, path).load(), lambda key: archive.read(f"{top}/data/{key}")


def _open_stream(path: Path) -> tuple[Any, Callable[[str], bytes]]:
    """Five pickles (magic, version, system, state, keys), then each storage after its length."""
    places = {}
    with path.open("rb") as file:
        if _WeightsOnly(file, path).load() != _STREAM_MAGIC:
            raise ValueError("it does not start as PyTorch's files do")
        for _ in ("version", "system"):
            _WeightsOnly(file, path).load()
        unpickler = _WeightsOnly(file, path)
        state = unpickler.load()
        for key in _WeightsOnly(file, path).load():
            (count,) = struct.unpack("<Q", file.read(8))
            size = count * np.dtype(unpickler.storages[key]).itemsize
            places[key] = (file.tell(), size)
            if file.seek(size, 1) > path.stat().st_size:
                raise ValueError("it ends inside a tensor")

    def read(key: str) -> bytes:
        with path.open("rb") as file:
            file.seek(places[key][0])
            return file.read(places[key][1])

    return state, read
