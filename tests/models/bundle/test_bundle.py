import contextlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2run.backend.scores import mean_kl
from gpt2run.engine.types import Draw, Span
from gpt2run.errors import UserError
from gpt2run.models import precision
from gpt2run.models.bundle.quantise import dequantise, quantise
from gpt2run.models.bundle.reader import Bundle
from gpt2run.models.bundle.tensors import read_tensor
from gpt2run.models.bundle.writer import add_file
from gpt2run.models.filenames import BUNDLE_FILES, MANIFEST, VOCABULARY, WEIGHTS
from gpt2run.prepare import prepare
from gpt2run.sampling import Sampling
from gpt2run.settings import load_settings
from gpt2run.text.chat_template import ChatTemplate
from gpt2run.text.corpus_index import CorpusIndex
from gpt2run.text.template_file import bundled_template
from gpt2run.text.tokenizer import Tokenizer
from tests.support.backends import (
    KERNELS,
    all_logits,
    backend_for,
    fetched,
    screened_so_far,
    screening_backend_for,
)
from tests.support.checkpoints import SHAPE, edit_json
from tests.support.damage import damaged_json
from tests.support.models import random_weights, write_json, write_run, write_transformers

TEXT = list(range(20, 60))
STORED = Path(__file__).parents[2] / "fixtures" / "bundles"


def make(source, out, wanted="auto"):
    return prepare(str(source), out, load_settings(precision=wanted))


@pytest.fixture(scope="module")
def original(tiny_model, tmp_path_factory):
    out = tmp_path_factory.mktemp("bundle")
    make(tiny_model, out)
    return out


@pytest.fixture
def bundle(original, tmp_path):
    return shutil.copytree(original, tmp_path / "bundle")


@given(st.integers(1, 130), st.integers(1, 130), st.sampled_from([0, 1e-20, 1, 1e20]))
def test_a_weight_is_within_half_a_step_of_its_outputs_scale(inputs, outputs, size):
    weights = np.random.default_rng(0).standard_normal((inputs, outputs), np.float32) * size
    restored = dequantise(*quantise(weights))
    error = np.abs(restored[:inputs, :outputs] - weights)
    assert (error <= np.abs(weights).max(axis=0) / 127 * 0.5001).all()
    assert not restored[inputs:].any()
    assert not restored[:, outputs:].any()


@pytest.mark.parametrize("path", KERNELS)
def test_a_bundle_gives_what_its_source_does_on_any_instruction_set(path, original, tiny_model):
    with backend_for(original, path) as prepared, backend_for(tiny_model, path) as direct:
        assert np.array_equal(all_logits(prepared, TEXT), all_logits(direct, TEXT))


@pytest.mark.slow
def test_an_int8_bundle_serves_where_there_are_no_kernels(original, tiny_model, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    with backend_for(original) as widened, backend_for(tiny_model, "float32") as exact:
        assert 0 < mean_kl(all_logits(exact, TEXT), all_logits(widened, TEXT)) < 0.005


@pytest.mark.parametrize("precision", ["int8", "float16", "float32"])
def test_stored_bundles_of_format_1_open_whole(precision):
    expected = np.array(json.loads((STORED / "logits-v1.json").read_text()))
    with backend_for(STORED / f"v1-{precision}") as backend:
        assert backend.bundle.precision == precision
        assert backend.bundle.vocabulary.merges[0] == ("Ġ", "t")
        assert np.abs(backend.logits([1, 2, 3])[-1] - expected).max() < 0.15


def test_the_fingerprint_follows_the_model_and_not_its_format(tiny_model, tmp_path):
    other = write_transformers(tmp_path / "other", seed=1)
    prints = [
        make(source, tmp_path / "out", precision).fingerprint
        for source, precision in (
            (tiny_model, "float32"),
            (tmp_path / "out", "float16"),
            (write_run(tmp_path / "run"), "int8"),
            (other, "int8"),
        )
    ]
    assert prints[0] == prints[1] == prints[2] != prints[3]


def test_a_bundle_in_an_archive_serves_after_its_files_are_gone(original, tmp_path):
    archive = shutil.make_archive(tmp_path / "bundle", "gztar", original)
    with backend_for(archive) as unpacked, backend_for(original) as direct:
        assert not unpacked.bundle.folder.exists()
        assert np.array_equal(all_logits(unpacked, TEXT), all_logits(direct, TEXT))


def test_another_precision_says_what_to_run(original):
    with pytest.raises(UserError, match=r"holds int8.*gpt2run prepare \S+ --precision float32"):
        fetched(model=str(original), precision="float32")


def test_only_a_bundle_is_ever_replaced(bundle, tiny_model):
    (bundle / "notes.txt").write_text("mine")
    for out in (bundle, tiny_model, bundle / "notes.txt"):
        with pytest.raises(UserError, match="left alone"):
            make(tiny_model, out)
    assert (bundle / "notes.txt").read_text() == "mine"


def test_a_failed_conversion_leaves_the_old_bundle_and_no_litter(bundle, tmp_path):
    weights = random_weights(SHAPE)
    weights["ln_f/b"][0] = np.nan
    before = Bundle(bundle).manifest
    with pytest.raises(UserError, match="NaN"):
        make(write_transformers(tmp_path / "nan", SHAPE, weights), bundle, "float32")
    assert Bundle(bundle).manifest == before
    assert sorted(os.listdir(tmp_path)) == ["bundle", "nan"]
    assert sorted(os.listdir(bundle)) == sorted(BUNDLE_FILES)


@pytest.mark.parametrize("name", [WEIGHTS, VOCABULARY])
def test_damage_is_found_before_serving(bundle, name):
    with (bundle / name).open("r+b") as file:
        file.write(b"oops")
    with pytest.raises(UserError, match=f"{name}: expected CRC32C"):
        Bundle(bundle)
    os.truncate(bundle / name, 100)
    with pytest.raises(UserError, match=f"{name}: expected .* bytes, found 100"):
        Bundle(bundle)


def test_a_later_format_asks_for_an_upgrade(bundle):
    edit_json(bundle / MANIFEST, version=4)
    with pytest.raises(UserError, match=r"version 4.*Upgrade"):
        Bundle(bundle)


@given(st.data())
def test_any_manifest_gives_a_bundle_or_a_clear_error(original, bundle, data):
    write_json(
        bundle / MANIFEST, data.draw(damaged_json(json.loads((original / MANIFEST).read_text())))
    )
    with contextlib.suppress(UserError):
        opened = Bundle(bundle)
        assert all(read_tensor(opened, name).shape == size for name, size in opened.tensors.items())
        opened.close()


@pytest.mark.slow
def test_auto_turns_to_float32_when_int8_harms_the_model(tiny_model, tmp_path, monkeypatch, caplog):
    measured = make(tiny_model, tmp_path / "int8").kl
    assert 0 < measured < precision.MOST_KL
    (tmp_path / "sitecustomize.py").write_text(
        f"from gpt2run.models import precision; precision.MOST_KL = {measured / 2}"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")  # for the child that converts
    monkeypatch.setattr(precision, "MOST_KL", measured / 2)
    assert make(tiny_model, tmp_path / "auto").precision == "float32"
    assert f"KL of {measured:.3g}" in caplog.text
    for model in (shutil.copytree(tiny_model, tmp_path / "model"), tmp_path / "int8"):
        for wanted, used in (("auto", "float32"), ("int8", "int8"), ("auto", "float32")):
            assert fetched(model=str(model), precision=wanted).facts["precision"] == used


def test_the_cache_follows_a_changed_source_and_mends_itself(tmp_path, capfd):
    def fingerprint():
        settings = {"precision": "float32", "cache_dir": tmp_path / "cache"}
        return fetched(model=str(tmp_path / "model"), **settings).facts["fingerprint"]

    write_transformers(tmp_path / "model")
    first = fingerprint()
    assert fingerprint() == first
    assert capfd.readouterr().err.count("Converting") == 1
    write_transformers(tmp_path / "model", seed=1)
    second = fingerprint()
    (cached,) = (tmp_path / "cache" / "bundles").iterdir()
    os.truncate(cached / WEIGHTS, 10)
    assert fingerprint() == second != first


def test_preparing_a_bundle_copies_it(original, tmp_path):
    assert make(original, tmp_path / "copy") == Bundle(tmp_path / "copy").manifest
    assert (tmp_path / "copy" / WEIGHTS).read_bytes() == (original / WEIGHTS).read_bytes()


def test_weights_past_float16_or_a_folder_that_cannot_be_written_are_named(tiny_model, tmp_path):
    weights = random_weights(SHAPE)
    weights["wpe"][0, 0] = 1e6
    with pytest.raises(UserError, match="wpe has weights too large for float16"):
        make(write_transformers(tmp_path / "large", SHAPE, weights), tmp_path / "out", "float16")
    with pytest.raises(UserError, match="cannot write /dev/null/out"):
        make(tiny_model, Path("/dev/null/out"))


def test_a_stored_bundle_of_format_1_keeps_its_encoding_and_fingerprint(tmp_path):
    stored = Bundle(STORED / "v1-float32")
    assert stored.end_ids == (stored.shape.end_id,)
    assert make(stored.folder, tmp_path, "float16").fingerprint == stored.manifest.fingerprint
    for opened in (stored, Bundle(tmp_path)):
        assert len(Tokenizer(opened.vocabulary).encode("<|endoftext|>")) == 13


def test_further_files_are_checked_and_travel_with_the_bundle(tiny_model, tmp_path):
    folder = tmp_path / "first"
    manifest = add_file(folder, make(tiny_model, folder, "float32"), "notes.txt", b"mine")
    manifest = add_file(folder, manifest, "empty", b"")
    for name in ("../outside", WEIGHTS):
        with pytest.raises(UserError, match="cannot hold"):
            add_file(folder, manifest, name, b"")
    archive = shutil.make_archive(tmp_path / "packed", "zip", folder)
    for source, wanted in ((folder, "auto"), (archive, "auto"), (folder, "float16")):
        make(source, tmp_path / "copy", wanted)
        copy = Bundle(tmp_path / "copy")
        assert [*map(copy.listed, ("notes.txt", "empty", "other"))] == [b"mine", b"", None]
    (folder / "notes.txt").write_bytes(b"ours")
    with pytest.raises(UserError, match=r"notes\.txt: expected CRC32C"):
        Bundle(folder)
    edit_json(folder / MANIFEST, files={"../outside": {"bytes": 0, "crc32c": "00000000"}})
    with pytest.raises(UserError, match="expected a bundle's manifest"):
        Bundle(folder)


def test_weights_changed_in_place_are_noticed_and_replaced_ones_do_no_harm(bundle, original):
    replaced = Bundle(bundle)
    make(original, bundle)
    changed = Bundle(bundle)
    changed.require_unchanged()
    os.truncate(bundle / WEIGHTS, 10)
    replaced.require_unchanged()
    with pytest.raises(UserError, match=r"weights\.bin was changed in place.*new folder"):
        changed.require_unchanged()


@pytest.mark.parametrize("precision", ["int8", "float32"])
def test_the_stored_llamas_of_format_3_open_whole(precision):
    expected = json.loads((STORED / "expected-v3.json").read_text())
    with backend_for(STORED / f"v3-{precision}.tar.xz") as backend:
        manifest, tokenizer = backend.bundle.manifest, Tokenizer(backend.bundle.vocabulary)
        assert (manifest.version, manifest.architecture) == (3, "llama")
        assert manifest.fingerprint == expected["fingerprint"]
        ids = ChatTemplate(tokenizer).encode([("user", "Is the ferry late?")], False, {})
        assert (ids, tokenizer.chat_sampling) == (expected["ids"], {"temperature": 0.6})
        assert tokenizer.decode(tokenizer.encode("the 猫", False)) == "the 猫"
        error = np.abs(backend.logits(ids)[-1] - expected["logits"]).max()
        assert error < (0.15 if precision == "int8" else 1e-3)


def test_the_stored_screening_file_of_format_3_gives_the_whole_layers_tokens():
    draws = tuple(Draw(Sampling(n % 3 / 2, n % 2 * 5), n / 30) for n in range(30))
    span = Span(0, 0, list(range(30)), draws)
    with screening_backend_for(STORED / "v3-screened.tar.xz") as backend:
        before = screened_so_far()
        [screened], [whole] = backend.step([span]), backend.step([span._replace(top_logprobs=0)])
        count, exact = np.subtract(screened_so_far(), before)
        assert (backend.bundle.manifest.version, count) == (3, 30)
        assert screened.token_ids == whole.token_ids and len(set(whole.token_ids)) > 10
        assert exact < count * backend.n_vocab / 2


def test_the_stored_bundle_of_format_2_opens_whole():
    expected = json.loads((STORED / "logits-v2.json").read_text())
    with backend_for(STORED / "v2-int8.tar.xz") as backend:
        bundle = backend.bundle
        assert bundle.manifest.version == 2 and bundle.listed("screen.bin")
        assert np.abs(backend.logits([1, 2, 3])[-1][:300] - expected).max() < 0.15
        [greedy] = backend.step([Span(0, 0, [1, 2, 3], (Draw(Sampling(0)),))])
        assert greedy.token_ids == [backend.logits([1, 2, 3])[-1].argmax()]
        files = {name: bytes(bundle.listed(name)) for name in ("template.toml", "banned.txt")}
        assert bundled_template(files, "").banned == ["darn"]
        corpus = CorpusIndex(bundle.listed("corpus.bin"))
        assert corpus.has_row("The ferry is late today") and not corpus.has_row("The ferry")
        assert len(Tokenizer(bundle.vocabulary).encode("<|endoftext|>")) == 1
