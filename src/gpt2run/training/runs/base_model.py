"""Finds the model that a run starts from, in a form that the run's kind can name."""

import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path

import msgspec
from safetensors.numpy import save_file

from gpt2run.errors import UserError
from gpt2run.models.bundle.reader import Bundle, is_bundle
from gpt2run.models.bundle.tensors import as_checkpoint
from gpt2run.models.filenames import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    NANOGPT_FILE,
    TOKEN_FILES,
    VOCABULARY,
    WEIGHT_FILES,
    step_of,
)
from gpt2run.models.formats.checkpoint import open_checkpoint
from gpt2run.models.formats.lora import find_base, weights_digest
from gpt2run.models.formats.stored import Checkpoint
from gpt2run.models.read_model import read_model
from gpt2run.models.shape import Floats
from gpt2run.models.sources import hub, local
from gpt2run.models.text_files import read_json
from gpt2run.text.vocabulary import END_OF_TEXT, AddedToken, Vocabulary
from gpt2run.training.runs.adapter_run import AdapterRun
from gpt2run.training.runs.folder import MODEL_FILE
from gpt2run.training.runs.history import HISTORY_FILE
from gpt2run.training.runs.simple_run import write_merges

log = logging.getLogger(__name__)


def read_checkpoint(path: Path, scratch: Path) -> Checkpoint:
    model = read_model(path, scratch)
    if not isinstance(model, Bundle):
        return model
    if model.precision != "float32":
        log.warning("starting from %s weights; the original checkpoint is better", model.precision)
    return as_checkpoint(model)


def resumed_adapter_run(run: Path, scratch: Path) -> AdapterRun:
    return AdapterRun(open_checkpoint(find_base(run), scratch, without_adapter=True), {}, [])


def new_adapter_run(
    path: Path, out: Path, scratch: Path
) -> tuple[AdapterRun, Mapping[str, Floats] | None]:
    """Also gives the adapter to go on from, if `path` is another such run.

    PEFT takes only a transformers export as a base. One on the hub or the disk is named, and any
    other model is put beside the adapter.
    """
    folder, earlier = path.parent if step_of(path.name) else path, None
    if (folder / ADAPTER_CONFIG).exists() and (folder / HISTORY_FILE).exists():
        earlier, path = folder / ADAPTER_FILES[0] if path == folder else path, find_base(folder)
    elif not _is_export(path):
        _write_export(read_checkpoint(path, scratch), path := scratch / "base")
    checkpoint = open_checkpoint(path, scratch, without_adapter=True)
    base, beside = {"base_model_name_or_path": str(path.resolve())}, []
    digest = ""
    if repository := hub.repository_of(path):
        base = {"base_model_name_or_path": repository, "revision": path.name}
    elif path.is_relative_to(scratch) or (path / ADAPTER_CONFIG).exists():
        base = {"base_model_name_or_path": str(out)}
        beside = [file for file in local.visible(path) if MODEL_FILE.fullmatch(file.name)]
    else:
        digest = weights_digest(path)
    run = AdapterRun(checkpoint, base, beside, digest)
    return run, run.read_file(earlier) if earlier else None


def _is_export(path: Path) -> bool:
    if not path.is_dir() or is_bundle(path) or not local.holds_export(path):
        return False
    has = {file.name for file in path.iterdir()}
    if has & {ADAPTER_CONFIG, NANOGPT_FILE} or "config.json" not in has:
        return False
    is_gpt2 = read_json(path / "config.json", "a configuration").get("model_type", "gpt2") == "gpt2"
    return not is_gpt2 or bool(has & {*TOKEN_FILES})


def _write_export(checkpoint: Checkpoint, folder: Path) -> None:
    shape, vocabulary = checkpoint.shape, checkpoint.vocabulary
    if shape.is_llama:
        raise UserError(
            "a Llama-style model can be tuned only from its transformers export, or from a run of "
            "gpt2run's. Name the model that this bundle was made from, or the result of PEFT's "
            "`merge_and_unload()` for an adapter."
        )
    folder.mkdir()
    config = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        **{name: getattr(shape, name) for name in ("n_embd", "n_head", "n_layer", "n_inner")},
        "vocab_size": shape.n_vocab,
        "n_positions": shape.n_ctx,
        "bos_token_id": shape.end_id,
        "eos_token_id": shape.end_id,
        "layer_norm_epsilon": shape.epsilon,
        "tie_word_embeddings": shape.tied,
    }
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {_transformers_name(name): checkpoint.read(name) for name in shape.tensors()}
    save_file(tensors, folder / WEIGHT_FILES[0], {"format": "pt"})
    write_merges(vocabulary, folder / "vocab.json", folder / "merges.txt")
    if not vocabulary.is_plain:
        if vocabulary.tokens[shape.end_id] == END_OF_TEXT and END_OF_TEXT in vocabulary.end_strings:
            vocabulary = _with_end_token(vocabulary, shape.end_id)
        (folder / VOCABULARY).write_bytes(msgspec.json.encode(vocabulary))


def _with_end_token(vocabulary: Vocabulary, end_id: int) -> Vocabulary:
    """gpt-2-simple spells it out, and an adapter learns it as one token."""
    if pipeline := vocabulary.pipeline:
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        token = {"id": end_id, "content": END_OF_TEXT, "special": True, **flags}
        pipeline = pipeline | {"added_tokens": [*pipeline["added_tokens"], token]}
    added = [*vocabulary.added, AddedToken(end_id, END_OF_TEXT)]
    return msgspec.structs.replace(vocabulary, added=added, pipeline=pipeline)


def _transformers_name(name: str) -> str:
    """`h0/ln_1/g` is `transformer.h.0.ln_1.weight`."""
    module = re.sub(r"^h(\d)", r"h.\1", re.sub("/[gwb]$", "", name)).replace("/", ".")
    kind = "bias" if name.endswith("/b") else "weight"
    return f"{module}.{kind}" if name == "lm_head" else f"transformer.{module}.{kind}"
