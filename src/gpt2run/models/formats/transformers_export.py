"""Reads what transformers and aitextgen save: safetensors or PyTorch files, whole or in shards."""

import functools
import re
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from gpt2run.console.wording import excerpt
from gpt2run.errors import UserError
from gpt2run.models.filenames import WEIGHT_FILES
from gpt2run.models.files import broken, read_json
from gpt2run.models.formats.stored import StoredModel, StoredTensor
from gpt2run.models.formats.torch_file import read_torch_file

# Options of GPT2Config that change the arithmetic, with the values that give GPT-2's own.
_SUPPORTED: dict[str, tuple[object, ...]] = {
    "model_type": ("gpt2",),
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_python_tanh"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "pruned_heads": ({},),
}


def read_transformers_export(folder: Path) -> StoredModel:
    config_file = folder / "config.json"
    config = read_json(config_file, "a model's configuration") if config_file.exists() else {}
    for option, supported in _SUPPORTED.items():
        if config.get(option) not in (None, *supported):
            raise UserError(
                f"{config_file}: expected GPT-2's {option} {supported[0]!r}, found "
                f"{excerpt(config[option])}. gpt2run serves GPT-2's architecture only."
            )
    first = next(folder / name for name in WEIGHT_FILES if (folder / name).exists())
    tensors: dict[str, StoredTensor] = {}
    for file in _shards(first) if first.suffix == ".json" else [first]:
        read = read_torch_file if file.suffix == ".bin" else _read_safetensors
        tensors |= {_openai_name(name): tensor for name, tensor in read(file).items()}
    return StoredModel(tensors, config, config_file, first.name)


def _shards(index: Path) -> list[Path]:
    expected = "a weight_map from tensors to the files beside it"
    files = read_json(index, expected).get("weight_map")
    names = list(files.values()) if isinstance(files, dict) else []
    if not names or not all(isinstance(n, str) and re.fullmatch(r"[^/\\\0]+", n) for n in names):
        raise broken(index, expected, excerpt(files))
    return [index.parent / name for name in sorted(set(names))]


def _read_safetensors(path: Path) -> dict[str, StoredTensor]:
    try:
        # Reading, unlike mapping, keeps only the tensor in hand resident.
        file = safe_open(path, framework="numpy", backend="pread")
    except (SafetensorError, OSError) as error:
        found = f"{path.stat().st_size:,} bytes" if path.is_file() else ""
        raise broken(
            path, "safetensors weights", f"{found} that are cut off or damaged ({error})"
        ) from None

    def load(name: str) -> NDArray[Any]:
        try:
            tensor: NDArray[Any] = file.get_tensor(name)
        except (SafetensorError, TypeError, AttributeError) as error:
            raise broken(path, f"float weights in {name}", str(error)) from None
        return tensor

    names = file.keys()
    return {
        name: StoredTensor(
            path, tuple(file.get_slice(name).get_shape()), functools.partial(load, name)
        )
        for name in names
    }


def _openai_name(name: str) -> str:
    """`transformer.h.0.ln_1.weight` is `h0/ln_1/g`."""
    # Wrappers (Lightning, DataParallel, torch.compile) put their own names in front.
    name = re.sub(r"^((model|module|_orig_mod|transformer)\.)+", "", name)
    owner, _, kind = re.sub(r"^h\.", "h", name).replace(".", "/").rpartition("/")
    if kind == "weight" and owner in ("wte", "wpe", "lm_head"):
        return owner
    short = {"weight": "g" if "ln_" in owner else "w", "bias": "b"}.get(kind, kind)
    return f"{owner}/{short}"
