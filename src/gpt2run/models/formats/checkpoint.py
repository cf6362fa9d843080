"""A checkpoint in any format, checked against itself and read tensor by tensor."""

import logging
import re
from pathlib import Path

import msgspec
import numpy as np

from gpt2run.console.wording import excerpt
from gpt2run.errors import UserError
from gpt2run.models.filenames import WEIGHT_FILES, step_of
from gpt2run.models.formats.config import read_shape
from gpt2run.models.formats.stored import Checkpoint, StoredModel
from gpt2run.models.formats.tf_checkpoint import read_tf_checkpoint
from gpt2run.models.formats.tokenizer_files import find_end_id, read_vocabulary
from gpt2run.models.formats.transformers_export import read_transformers_export
from gpt2run.models.shape import Floats
from gpt2run.models.sources import hub
from gpt2run.text.vocabulary import Vocabulary

log = logging.getLogger(__name__)

GPT2_VOCABULARY_SIZE = 50257


def open_checkpoint(path: Path, scratch: Path) -> Checkpoint:
    """`path` is a folder that holds one model, or a file of the step that is wanted."""
    folder, step = (path, None) if path.is_dir() else (path.parent, step_of(path.name))
    if not step and any((folder / name).exists() for name in WEIGHT_FILES):
        stored = read_transformers_export(folder)
    else:
        stored = read_tf_checkpoint(folder, scratch, step)
    sizes = _sizes(stored, folder)
    shape = read_shape(stored.config, str(stored.config_file), sizes | {"tied": _tied(stored)})
    vocabulary = read_vocabulary(folder, shape.n_vocab) or _gpt2_vocabulary(folder, sizes)
    end_id = find_end_id(folder, vocabulary, stored.config.get("eos_token_id"))
    shape = msgspec.structs.replace(shape, end_id=end_id)

    expected = shape.tensors()
    for name, dimensions in expected.items():
        if _dimensions(stored, folder, name, len(dimensions)) != dimensions:
            tensor = stored.tensors[name]
            raise UserError(
                f"{tensor.file}: expected {name} to be {list(dimensions)}, "
                f"found {list(tensor.dimensions)}"
            )

    def read(name: str) -> Floats:
        tensor = stored.tensors[name]
        values = tensor.load()
        if "float" not in values.dtype.name:
            raise UserError(f"{tensor.file}: expected floats in {name}, found {values.dtype.name}")
        floats = np.ascontiguousarray(values, np.float32).reshape(expected[name])
        if not np.isfinite([floats.min(), floats.max()]).all():
            raise UserError(
                f"{tensor.file}: expected finite weights, found NaN or infinity in {name}. "
                "Training diverged: use an earlier step, or a lower learning rate."
            )
        return floats

    return Checkpoint(shape, vocabulary, read, stored.label)


def _dimensions(stored: StoredModel, folder: Path, name: str, rank: int) -> tuple[int, ...]:
    tensor = stored.tensors.get(name)
    if tensor is None or len(tensor.dimensions) != rank:
        found = f"tensors such as {excerpt(sorted(stored.tensors)[:2], 100)}"
        raise UserError(
            f"{folder / stored.label}: expected GPT-2's tensor {name}, found only {found}. "
            "It is incomplete, or another architecture."
        )
    return tensor.dimensions


def _sizes(stored: StoredModel, folder: Path) -> dict[str, int]:
    """The sizes that the tensors show."""
    n_vocab, n_embd = _dimensions(stored, folder, "wte", 2)
    return {
        "n_embd": n_embd,
        "n_layer": sum(bool(re.fullmatch(r"h\d+/ln_1/g", name)) for name in stored.tensors),
        "n_vocab": n_vocab,
        "n_ctx": _dimensions(stored, folder, "wpe", 2)[0],
        "n_inner": _dimensions(stored, folder, "h0/mlp/c_fc/w", 2)[1],
    }


def _tied(stored: StoredModel) -> bool:
    output = stored.tensors.get("lm_head")
    if output is None:
        return stored.config.get("tie_word_embeddings") is not False
    return np.array_equal(output.load(), stored.tensors["wte"].load())


def _gpt2_vocabulary(folder: Path, sizes: dict[str, int]) -> Vocabulary:
    if sizes["n_vocab"] != GPT2_VOCABULARY_SIZE:
        raise UserError(
            f"{folder} has no tokenizer, and GPT-2's {GPT2_VOCABULARY_SIZE} tokens do not fit a "
            f"model of {sizes['n_vocab']}. Add its tokenizer.json, or encoder.json and vocab.bpe."
        )
    log.info("%s has no tokenizer; using GPT-2's own, from %s", folder, hub.STOCK_MODEL)
    vocabulary = read_vocabulary(hub.download_stock_tokenizer(), GPT2_VOCABULARY_SIZE)
    assert vocabulary is not None
    return vocabulary
