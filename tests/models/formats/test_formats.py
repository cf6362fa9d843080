"""Every format, as people really bring it, gives the same model as the clean folder."""

import codecs
import json
import os
import shutil
import tarfile
import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from gpt2run.errors import UserError
from gpt2run.models.sources import resolve
from gpt2run.text.tokenizer import Tokenizer
from tests.support.checkpoints import SHAPE, WEIGHTS, assert_is_the_model, edit_json, read
from tests.support.models import (
    MERGES,
    TOKENS,
    random_weights,
    tiny_shape,
    write_json,
    write_run,
    write_step,
    write_transformers,
)
from tests.support.reference import run_reference

OTHER = random_weights(SHAPE, seed=1)


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "drive" / "checkpoint" / "run1", SHAPE, WEIGHTS)


@pytest.fixture
def export(tmp_path):
    return write_transformers(tmp_path / "export", SHAPE, WEIGHTS)


def test_openais_download(tmp_path):
    assert_is_the_model(write_run(tmp_path / "124M", SHAPE, WEIGHTS, step="model.ckpt"))


@pytest.mark.parametrize("form", ["tar", "gztar", "zip"])
def test_archives_named_or_dropped_into_a_folder(run, export, form, tmp_path):
    for folder in (run.parents[1], export):
        archive = shutil.make_archive(tmp_path / folder.name.upper() / "my run (1)", form, folder)
        assert_is_the_model(archive)
        assert_is_the_model(os.path.dirname(archive))


def test_archives_with_absolute_or_windows_paths(run, tmp_path):
    with (
        tarfile.open(tmp_path / "a.tar", "w") as tar,
        zipfile.ZipFile(tmp_path / "a.zip", "w") as z,
    ):
        for file in run.iterdir():
            member = tar.gettarinfo(file)
            member.name = f"/content/run1/{file.name}"
            with file.open("rb") as data:
                tar.addfile(member, data)
            z.writestr(f"checkpoint\\run1\\{file.name}", file.read_bytes())
    assert_is_the_model(tmp_path / "a.tar")
    assert_is_the_model(tmp_path / "a.zip")


def test_a_nested_littered_folder_with_an_awkward_name(run, tmp_path):
    top = tmp_path / "Mon modèle [v2] (copy) *"
    inner = shutil.copytree(run, top / "content" / "drive" / "My Drive" / "checkpoint" / "run1")
    shutil.copytree(run, top / "__MACOSX" / "run1")
    shutil.copytree(run, top / ".ipynb_checkpoints")
    for name in ("._model-99.index", "._hparams.json", ".DS_Store", "events.out.tfevents.1"):
        (inner / name).write_bytes(b"\0\5\x16\7")
    assert_is_the_model(top)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.rstrip("\n").encode(),
        lambda text: (text + "\n\n").encode(),
    ],
    ids=["crlf", "bom", "utf-16", "no final newline", "blank lines"],
)
def test_text_files_that_an_editor_saved_again(run, resave):
    write_step(run, "model-20", OTHER)  # chosen if the pointer were misread
    for name in ("checkpoint", "hparams.json", "encoder.json", "vocab.bpe"):
        (run / name).write_bytes(resave((run / name).read_text("utf-8")))
    assert_is_the_model(run)


@pytest.mark.parametrize("path", ["/content/checkpoint/run1/model-10", r"C:\\runs\\run1\\model-10"])
def test_a_pointer_from_another_machine_still_picks_its_step(run, path):
    write_step(run, "model-20", OTHER)
    (run / "checkpoint").write_text(f'model_checkpoint_path: "{path}"\n')
    assert assert_is_the_model(run).label == "model-10"


@pytest.mark.parametrize("pointer", ['model_checkpoint_path: "model-5"', "", None])
def test_without_a_usable_pointer_the_highest_step_by_number_wins(run, pointer):
    write_step(run, "model-9", OTHER)
    (run / "checkpoint").unlink() if pointer is None else (run / "checkpoint").write_text(pointer)
    assert assert_is_the_model(run).label == "model-10"


def test_a_step_or_a_file_can_be_named(run, export):
    write_step(run, "model-20", OTHER)
    (run / "checkpoint").unlink()
    for source in (run / "model-10", run / "model-10.index", export / "model.safetensors"):
        assert_is_the_model(source)


def test_several_runs_are_listed(run):
    shutil.copytree(run, run.with_name("run2"))
    with pytest.raises(UserError, match=r"2 models.*\n  checkpoint/run1\n  checkpoint/run2"):
        read(run.parents[1])


@pytest.mark.slow
def test_a_run_without_hparams_or_tokenizer_gets_gpt2s_own(tmp_path, caplog):
    shape = tiny_shape(n_embd=768, n_head=12, n_layer=1, n_vocab=50257, end_id=50256)
    write_step(tmp_path / "run1", "model-1", random_weights(shape))
    checkpoint = read(tmp_path / "run1")
    assert checkpoint.shape == shape
    assert Tokenizer(checkpoint.vocabulary).encode("Hello world") == [15496, 995]
    assert "using GPT-2's own" in caplog.text
    assert "sizes from the tensors" in caplog.text


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_shards_of_any_float_without_the_transformer_prefix(export, dtype):
    tensors = load_file(export / "model.safetensors")
    (export / "model.safetensors").unlink()
    files = {name.removeprefix("transformer."): f"s{len(name) % 2}.safetensors" for name in tensors}
    for shard in set(files.values()):
        own = [name for name in files if files[name] == shard]
        save_file({n: tensors[f"transformer.{n}"].astype(dtype) for n in own}, export / shard)
    write_json(export / "model.safetensors.index.json", {"weight_map": files})
    assert_is_the_model(export, {name: value.astype(dtype) for name, value in WEIGHTS.items()})


@pytest.mark.slow
def test_what_transformers_and_pytorch_really_write(export, tmp_path):
    run_reference(
        """
import shutil, sys, torch, transformers
source, out = sys.argv[1:]
model = transformers.GPT2LMHeadModel.from_pretrained(source)
model.save_pretrained(out + "/sharded", max_shard_size="100KB")
transformers.GPT2TokenizerFast.from_pretrained(source).save_pretrained(out + "/sharded")
for name, zipped in (("zip", True), ("stream", False)):
    shutil.copytree(source, f"{out}/{name}", ignore=shutil.ignore_patterns("*.safetensors"))
    state = {key: value.t().contiguous().t() if "c_fc" in key else value
             for key, value in model.state_dict().items()}
    torch.save(state, f"{out}/{name}/pytorch_model.bin", _use_new_zipfile_serialization=zipped)
""",
        export,
        tmp_path,
    )
    for name in ("sharded", "zip", "stream"):
        assert_is_the_model(tmp_path / name)
    for name in ("zip", "stream"):
        file = tmp_path / name / "pytorch_model.bin"
        os.truncate(file, file.stat().st_size // 2)
        with pytest.raises(UserError, match=r"pytorch_model\.bin.*cut off"):
            read(tmp_path / name)


def test_aitextgens_tokenizer_with_an_added_token_as_the_end(tmp_path):
    shape = tiny_shape(n_vocab=len(TOKENS) + 1, n_ctx=32, end_id=len(TOKENS), tied=False)
    folder = write_transformers(tmp_path / "trained_model", shape)
    ids = json.loads((folder / "vocab.json").read_text("utf-8"))
    added = [{"id": len(TOKENS), "content": "<é nd>"}, {"id": 9999, "content": "<pad>"}]
    tokenizer = {
        "model": {"vocab": ids, "merges": MERGES},
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True},
        "normalizer": {"type": "Lowercase"},
        "added_tokens": added,
    }
    write_json(folder / "aitextgen.tokenizer.json", tokenizer)
    checkpoint = read(folder)
    assert checkpoint.shape == shape
    ours = Tokenizer(checkpoint.vocabulary)
    assert ours.encode("THE<é nd>") == [ids["Ġthe"], len(TOKENS)]
    assert ours.decode(ours.encode("a<é nd><pad>")) == " a<é nd> <pad>"


def test_a_default_end_token_outside_a_custom_vocabulary_gives_way(export):
    edit_json(export / "config.json", eos_token_id=50256)
    assert_is_the_model(export)


def test_the_default_is_the_drop_folder_unless_it_is_empty(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "README.md").touch()
    assert resolve.default_source() == "openai-community/gpt2"
    assert "using the stock" in caplog.text
    (tmp_path / "model" / "run1.rar").touch()
    with pytest.raises(UserError, match=r"expected a checkpoint.*run1\.rar"):
        read(resolve.default_source())
