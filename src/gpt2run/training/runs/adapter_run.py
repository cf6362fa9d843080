"""A run that is a PEFT adapter. docs/reference/formats.md promises its files."""

import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save

from gpt2run.console.wording import excerpt
from gpt2run.errors import UserError
from gpt2run.models.filenames import ADAPTER_CONFIG, ADAPTER_FILES, ADAPTER_STEP, BASE_DIGEST
from gpt2run.models.formats.stored import Checkpoint
from gpt2run.models.formats.transformers_export import read_tensors
from gpt2run.models.shape import Floats, Shape, Tensors
from gpt2run.models.text_files import broken
from gpt2run.training.runs.files import put

RANK, SCALE = 16, 2.0
_LLAMA_MODULES = {
    "attn/c_attn": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attn/c_proj": ("self_attn.o_proj",),
    "mlp/c_fc": ("mlp.up_proj",),
    "mlp/c_gate": ("mlp.gate_proj",),
    "mlp/c_proj": ("mlp.down_proj",),
}


def adapter_tensors(shape: Shape) -> Tensors:
    """A layer gains SCALE * a.T @ b. Queries, keys and values share their `a`."""
    tensors: Tensors = {}
    for layer, (inputs, outputs) in _layers(shape).items():
        tensors |= {f"{layer}/lora_a": (RANK, inputs), f"{layer}/lora_b": (RANK, outputs)}
    return tensors


class AdapterRun:
    def __init__(
        self, checkpoint: Checkpoint, base: Mapping[str, Any], beside: list[Path], digest: str = ""
    ) -> None:
        """`base` names the base model for PEFT. `beside` are its files, if the run holds them.

        `digest` is that of its weights, if they stay in a folder where they could change.
        """
        self._digest = digest
        self.checkpoint, self._base, self._beside = checkpoint, base, beside

    def describe(self, drafts: Path) -> None:
        shape = self.checkpoint.shape
        names = {module.rpartition(".")[2] for _, module, _ in _modules(shape)}
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            **self._base,
            "r": RANK,
            "lora_alpha": int(SCALE * RANK),
            "target_modules": sorted(names),
            "fan_in_fan_out": not shape.is_llama,
        }
        (drafts / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        if self._digest:
            (drafts / BASE_DIGEST).write_text(f"{self._digest}\n")
        for file in self._beside:
            shutil.copyfile(file, drafts / file.name)

    def write(self, drafts: Path, label: str, weights: Mapping[str, Floats]) -> None:
        tensors = {}
        for layer, module, outputs in _modules(self.checkpoint.shape):
            tensors[f"{module}.lora_A.weight"] = weights[f"{layer}/lora_a"]
            tensors[f"{module}.lora_B.weight"] = weights[f"{layer}/lora_b"][:, outputs].T.copy()
        (drafts / f"{label}{ADAPTER_STEP}").write_bytes(save(tensors, {"format": "pt"}))

    def read(self, run: Path, label: str) -> Mapping[str, Floats]:
        return self.read_file(run / f"{label}{ADAPTER_STEP}")

    def read_file(self, file: Path) -> Mapping[str, Floats]:
        shape, stored = self.checkpoint.shape, read_tensors(file)
        weights = {
            name: np.zeros(size, np.float32) for name, size in adapter_tensors(shape).items()
        }
        try:
            for layer, module, outputs in _modules(shape):
                weights[f"{layer}/lora_a"][:] = stored[f"{module}.lora_A.weight"].floats()
                weights[f"{layer}/lora_b"][:, outputs] = (
                    stored[f"{module}.lora_B.weight"].floats().T
                )
        except (KeyError, ValueError) as error:
            raise broken(file, "an adapter of its base model", excerpt(str(error), 100)) from None
        return weights

    def serve(self, run: Path, label: str, last: int) -> None:
        try:
            put(run / ADAPTER_FILES[0], (run / f"{label}{ADAPTER_STEP}").read_bytes())
        except OSError as error:
            raise UserError(f"cannot read {error.filename}: {error.strerror}") from None


def _layers(shape: Shape) -> Tensors:
    return {name[:-2]: size for name, size in shape.tensors().items() if name.endswith("/w")}


def _modules(shape: Shape) -> Iterator[tuple[str, str, slice]]:
    """Each of PEFT's modules, with our layer and the part of its outputs that the module has."""
    for layer in _layers(shape):
        block, _, name = layer.partition("/")
        if not shape.is_llama:
            path = f"base_model.model.transformer.h.{block[1:]}.{name.replace('/', '.')}"
            yield layer, path, slice(None)
            continue
        ends = np.cumsum([0, shape.n_head, shape.kv_heads, shape.kv_heads]) * shape.head_size
        modules = _LLAMA_MODULES[name]
        for at, module in enumerate(modules):
            outputs = slice(ends[at], ends[at + 1]) if modules[1:] else slice(None)
            yield layer, f"base_model.model.model.layers.{block[1:]}.{module}", outputs
