"""Merges a PEFT LoRA adapter into its base model, one tensor at a time as they are read."""

import hashlib
import math
import re
from collections import defaultdict
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from gpt2run.console.wording import excerpt
from gpt2run.errors import UserError
from gpt2run.models.filenames import ADAPTER_CONFIG, ADAPTER_FILES, BASE_DIGEST
from gpt2run.models.formats.architectures import Unsupported, is_tied
from gpt2run.models.formats.stored import StoredModel, StoredTensor
from gpt2run.models.formats.transformers_export import (
    by_openai_names,
    openai_name,
    read_tensors,
    read_transformers_export,
)
from gpt2run.models.shape import Floats
from gpt2run.models.sources import hub, local
from gpt2run.models.text_files import broken, read_json

_EXPECTED = "a LoRA adapter that can be merged"
# These matter only in training, or show in which tensors were saved. Any other must be unset.
_HARMLESS = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type", "r"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "bias", "lora_bias", "use_dora"),
    *("target_modules", "exclude_modules", "modules_to_save", "rank_pattern", "layers_pattern"),
    *("layers_to_transform", "megatron_core", "qalora_group_size", "eva_config", "merge_weights"),
    "runtime_config",
}
# The other ways to start an adapter, such as PiSSA, also change the base, which is not saved.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_ROWS_AT_ONCE = 64  # This bounds the memory that float64 takes.
_WEIGHTS = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)")
_PART = re.compile(
    r"(?:base_model\.model\.)?(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(\.weight|\.bias)?"
)


class _Options(msgspec.Struct):
    peft_type: str = "LORA"
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    init_lora_weights: bool | str = True
    ensure_weight_tying: bool = False


def read_adapted(folder: Path, step_file: Path | None = None) -> StoredModel:
    """The base is beside the adapter, or wherever the adapter's configuration says."""
    options = _read_options(folder / ADAPTER_CONFIG)
    file = step_file or next(
        (folder / name for name in ADAPTER_FILES if (folder / name).exists()), None
    )
    if file is None:
        raise UserError(f"{folder / ADAPTER_FILES[0]} is missing; {ADAPTER_CONFIG} describes it")
    base = read_transformers_export(find_base(folder))

    whole: dict[str, StoredTensor] = {}
    modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in read_tensors(file).items():
        if part := _PART.fullmatch(name):
            modules[part[1]][part[2] + (".bias" if part[3] == ".bias" else "")] = tensor
        else:
            whole[name.replace(".base_layer.", ".")] = tensor
    replaced = by_openai_names(whole)
    tensors = base.tensors | replaced
    targets = {openai_name(f"{module}.weight"): module for module in modules}
    if is_tied(base.config) and "wte" in base.tensors:
        # PEFT changes the embedding and the output layer apart, unless one was saved for both.
        shared = tensors if "wte" in targets else base.tensors
        tensors.setdefault("lm_head", shared["wte"])
    if options.ensure_weight_tying and len({"wte", "lm_head"} & {*targets, *replaced}) == 1:
        raise broken(folder / ADAPTER_CONFIG, _EXPECTED, "ensure_weight_tying with one of the pair")
    for name, module in targets.items():
        if name not in tensors:
            raise broken(file, f"layers that {base.config_file.parent} has", excerpt(module, 100))
        alpha = _alpha(options, module, folder / ADAPTER_CONFIG)
        tensors |= _merged(tensors, name, modules[module], alpha, options.use_rslora)
    # Tokens may have been added for the training, and the adapter then holds the larger tables.
    config = base.config | ({"vocab_size": None} if "wte" in replaced else {})
    label = f"{file.name} merged into {base.label}"
    return StoredModel(tensors, config, base.config_file, label, (folder, *base.folders))


def _read_options(path: Path) -> _Options:
    config = read_json(path, "a PEFT adapter's configuration")
    try:
        options = msgspec.convert(config, _Options)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise broken(path, _EXPECTED, f"something else ({error})") from None
    refused = ["peft_type"] * (options.peft_type != "LORA")
    refused += ["init_lora_weights"] * (options.init_lora_weights not in _PLAIN_STARTS)
    known = {*_HARMLESS, *_Options.__struct_fields__}
    refused += [key for key, value in config.items() if value and key not in known]
    if refused:
        raise UserError(
            f"{path}: expected {_EXPECTED}, found {excerpt(refused[0])} set to "
            f"{excerpt(config[refused[0]])}. Save the result of PEFT's `merge_and_unload()`."
        )
    return options


def weights_digest(export: Path) -> str:
    digest = hashlib.sha256()
    for file in local.visible(export):
        if _WEIGHTS.fullmatch(file.name):
            with file.open("rb") as opened:
                digest.update(hashlib.file_digest(opened, "sha256").digest())
    return digest.hexdigest()


def find_base(folder: Path) -> Path:
    base = local.adapter_base(folder)
    if isinstance(base, Path):
        recorded = folder / BASE_DIGEST
        if recorded.exists() and recorded.read_bytes().strip() != weights_digest(base).encode():
            raise UserError(
                f"the weights in {base} are not those that {folder} was trained on. Put those "
                f"back. If you have only saved them in another form, remove {recorded}."
            )
        return base
    reason = "it is not on this disk"
    if base and hub.looks_like_hub_name(base):
        try:
            if local.holds_export(found := hub.download_model(base)):
                return found
            reason = "that is an adapter too"
        except Unsupported as error:
            raise Unsupported(
                f"{folder / ADAPTER_CONFIG} names a base that cannot be served. {error} If that is "
                "a quantised copy, name the original as base_model_name_or_path."
            ) from None
        except UserError as error:
            reason = str(error)
    raise UserError(
        f"{folder / ADAPTER_CONFIG} names the base model {excerpt(base, 200)}, but {reason}. "
        "Copy the base model's files into the adapter's folder."
    )


def _alpha(options: _Options, module: str, config_file: Path) -> float:
    for pattern, alpha in (options.alpha_pattern or {}).items():
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return alpha
        except re.error:
            raise broken(config_file, "patterns in alpha_pattern", excerpt(pattern)) from None
    return options.lora_alpha


def exact_product(left: Floats, right: Floats) -> Floats:
    """`left @ right`, with the same bits on every CPU, since a fingerprint covers them.

    BLAS adds in an order that depends on the CPU. So each row of `left` and each column of `right`
    is rounded to so few bits that float64 holds every sum exactly.
    """
    bits = (53 - (len(right) - 1).bit_length()) // 2

    def rounded(matrix: Floats, axis: int) -> NDArray[np.float64]:
        _, exponents = np.frexp(np.abs(matrix).max(axis, keepdims=True))
        steps = np.rint(np.ldexp(matrix.astype(np.float64), bits - exponents))
        return np.asarray(np.ldexp(steps, exponents - bits))

    rows, columns = rounded(left, 1), rounded(right, 0)
    product = np.empty((len(rows), columns.shape[1]), np.float32)
    for at in range(0, len(rows), _ROWS_AT_ONCE):
        # Adding zero turns -0, which the order can also give, into 0.
        product[at : at + _ROWS_AT_ONCE] = rows[at : at + _ROWS_AT_ONCE] @ columns + 0.0
    return product


def _merged(
    tensors: dict[str, StoredTensor],
    name: str,
    parts: dict[str, StoredTensor],
    alpha: float,
    rank_stabilised: bool,
) -> dict[str, StoredTensor]:
    """A layer's weight plus scale * B @ A, and its bias if the adapter has one."""
    weight, file = tensors[name], next(iter(parts.values())).file
    flipped = name == "lm_head"  # alone in being [outputs, inputs]
    sizes = weight.dimensions[::-1] if flipped else weight.dimensions
    rank = parts["A"].dimensions[0] if "A" in parts and parts["A"].dimensions else 0
    bias = f"{name[:-1]}b"
    fitting: dict[str, tuple[int, ...]] = {"A": (rank, *sizes[:-1]), "B": (*sizes[1:], rank)}
    if "magnitude_vector" in parts:
        fitting["magnitude_vector"] = sizes[1:]
    elif "B.bias" in parts and bias in tensors:
        fitting["B.bias"] = tensors[bias].dimensions
    found = {part: tensor.dimensions for part, tensor in sorted(parts.items())}
    if found != fitting or not rank or len(sizes) != 2:
        expected = f"lora_A and lora_B that fit {name} {list(weight.dimensions)}"
        raise broken(file, expected, f"{found}; it belongs to another base model")
    scale = np.float32(alpha / (math.sqrt(rank) if rank_stabilised else rank))

    def load_weight() -> Floats:
        merged = exact_product(parts["A"].floats().T, scale * parts["B"].floats().T)
        merged += weight.floats().T if flipped else weight.floats()
        if "magnitude_vector" in parts:  # DoRA learns the length of each output's weights
            merged *= parts["magnitude_vector"].floats() / np.linalg.norm(merged, axis=0)
        return merged.T if flipped else merged

    def load_bias() -> Floats:
        return base_bias.floats() + scale * parts["B.bias"].floats()

    changed = {name: StoredTensor(file, weight.dimensions, load_weight)}
    if "B.bias" in parts:
        base_bias = tensors[bias]
        changed[bias] = StoredTensor(file, base_bias.dimensions, load_bias)
    return changed
