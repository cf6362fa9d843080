"""An export gives the ids, scores, text and stopping place that transformers and peft give."""

import json

import numpy as np
import pytest

from gpt2run.backend.reference import final_hidden
from gpt2run.models.bundle.reader import Bundle
from gpt2run.models.bundle.tensors import as_checkpoint
from gpt2run.prepare import prepare
from gpt2run.settings import load_settings
from gpt2run.text.tokenizer import Tokenizer
from tests.support.checkpoints import read
from tests.support.reference import run_reference
from tests.support.server import ROOT

pytestmark = pytest.mark.slow

EXPORTS = [
    *("dialogue", "gelu", "inverse-layer", "unscaled", "upcast", "end-list", "aitextgen"),
    *("bos", "spaced", "split", "added-file", "map-file", "map-list", "nanogpt", "nanogpt-no-bias"),
    *("lora", "lora-beside", "lora-patterns", "lora-dora", "lora-bias", "lora-embedding"),
    *("lora-head", "lora-saved-head", "lora-saved-embedding", "lora-resized"),
    *(f"options-{seed}" for seed in range(16)),
]


@pytest.fixture(scope="module")
def made(tiny_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("exports")
    run_reference((ROOT / "tests/support/make_exports.py").read_text("utf-8"), tiny_model, out)
    return out, json.loads((out / "expected.json").read_text())


def log_probabilities(checkpoint, ids):
    hidden = final_hidden(checkpoint, np.array([ids]))[0]
    logits = hidden @ checkpoint.read(checkpoint.shape.output_table).T
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


@pytest.mark.parametrize("name", EXPORTS)
def test_it_behaves_as_in_its_own_tool_before_and_after_prepare(made, name, tmp_path):
    folder, recorded = made
    expected = recorded["exports"][name]
    prepare(str(folder / name), tmp_path / "bundle", load_settings(precision="float32"))
    bundle = Bundle(tmp_path / "bundle")
    for checkpoint in (read(folder / name), as_checkpoint(bundle)):
        tokenizer = Tokenizer(checkpoint.vocabulary)
        assert [tokenizer.encode(text) for text in recorded["texts"]] == expected["ids"]
        prompt, written = expected["ids"][0], []
        assert np.abs(log_probabilities(checkpoint, prompt) - expected["scores"]).max() < 2e-3
        while len(written) < 12 and set(written).isdisjoint(bundle.end_ids):
            written.append(int(log_probabilities(checkpoint, prompt + written)[-1].argmax()))
        assert written == expected["greedy"]
    assert name != "end-list" or len(expected["greedy"]) < 12
