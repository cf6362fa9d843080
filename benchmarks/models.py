"""The models that benchmarks run, and their tokenizers."""

import json
import random
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from benchmarks.launcher import BUILD
from gpt2run.models.bundle.reader import Bundle, is_bundle
from gpt2run.models.formats.checkpoint import open_checkpoint
from gpt2run.models.formats.tokenizer_files import read_vocabulary
from gpt2run.models.shape import Gpt2Shape
from gpt2run.models.sources import hub
from gpt2run.text.tokenizer import Tokenizer
from tests.support.llamas import SHAPES, write_llama
from tests.support.models import random_weights, write_json, write_transformers

SHAPE_355M = Gpt2Shape(
    n_vocab=50257, n_ctx=1024, n_embd=1024, n_head=16, n_layer=24, n_inner=4096, end_id=50256
)


@contextmanager
def building(target: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `target` only if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        folder = Path(scratch) / target.name
        folder.mkdir()
        yield folder
        folder.rename(target)


def stock_model() -> Path:
    return hub.download_model(hub.STOCK_MODEL)


def smollm2() -> Path:
    return hub.download_model("HuggingFaceTB/SmolLM2-135M-Instruct")


def tokenizer_of(model: Path) -> Tokenizer:
    if is_bundle(model):
        with closing(Bundle(model)) as bundle:
            return Tokenizer(bundle.vocabulary)
    with tempfile.TemporaryDirectory() as scratch:
        return Tokenizer(open_checkpoint(model, Path(scratch)).vocabulary)


def stock_tokenizer() -> Tokenizer:
    return Tokenizer(read_vocabulary(hub.download_stock_tokenizer(), SHAPE_355M.n_vocab))


def add_stock_tokenizer(folder: Path) -> None:
    for name in ("vocab.json", "merges.txt", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hub.download_stock_tokenizer() / name, folder / name)


def random_qwen() -> Path:
    """Qwen2.5-0.5B's shape with random weights, and SmolLM2's tokenizer with random merges."""
    target, shape = BUILD / "models" / "random-qwen", SHAPES["Qwen2.5-0.5B"]
    if not target.exists():
        whole = json.loads((smollm2() / "tokenizer.json").read_text("utf-8"))
        ids, merges = whole["model"]["vocab"], whole["model"]["merges"]
        short, pick = [token for token in ids if len(token) <= 4], random.Random(0)
        while len(ids) < shape.n_tokens:
            if "".join(pair := pick.choices(short, k=2)) not in ids:
                ids["".join(pair)] = len(ids)
                merges.append(" ".join(pair))
        weights = random_weights(shape)
        for name in (name for name in weights if name.endswith("c_proj/w")):
            weights[name] /= 4 * shape.n_layer  # Or its depth would magnify every rounding.
        weights["ln_f/g"][::2] *= -1  # Or it would only repeat its last token.
        with building(target) as folder:
            write_llama(folder, shape, weights, eos_token_id=2)
            write_json(folder / "tokenizer.json", whole)
            shutil.copyfile(smollm2() / "tokenizer_config.json", folder / "tokenizer_config.json")
    return target


def random_355m() -> Path:
    """GPT-2 355M's shape and tokenizer with random weights, in transformers' format. Made once."""
    target = BUILD / "models" / "random-355m"
    if not target.exists():
        with building(target) as folder:
            write_transformers(folder, SHAPE_355M)
            add_stock_tokenizer(folder)
    return target
