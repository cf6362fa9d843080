"""What a file is, by its name alone. A disk, an archive and a bucket all go by these."""

import re

from gpt2run.text.filenames import CORPUS_FILE

# Every bundle's. Its vocabulary is also in runs whose tokenizer needs more than a pair of files.
MANIFEST, WEIGHTS, VOCABULARY = BUNDLE_FILES = (
    "gpt2run-bundle.json",
    "weights.bin",
    "vocabulary.json",
)
SCREEN = "screening.bin"  # a further file of an int8 bundle
CONFIG_FILES = ("config.json", "hparams.json")  # either gives a checkpoint's sizes
NANOGPT_FILE = "ckpt.pt"
# A transformers export's and nanoGPT's, in order of preference.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    NANOGPT_FILE,
)
# A PEFT adapter's.
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_STEP = ".lora.safetensors"  # This ends the name of each step in a run that is an adapter.
BASE_DIGEST = "base.sha256"  # Such a run has this if it names its base by a path.
# Any of these holds a tokenizer's tokens.
TOKEN_FILES = (VOCABULARY, "tokenizer.json", "encoder.json", "vocab.json")
# aitextgen saves these in the working folder, and the weights in trained_model/ below it.
AITEXTGEN_FILES = ("aitextgen.tokenizer.json", "aitextgen-vocab.json", "aitextgen-merges.txt")
CHAT_TEMPLATE_FILE = "chat_template.jinja"
ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip")
_STEP_PART = re.compile(r"(?!\._)(.+)\.(index|data-\d{5}-of-\d{5}|lora\.safetensors)")


def step_of(name: str) -> str | None:
    """`model-1000` for a file of that step of a TensorFlow checkpoint, or of an adapter."""
    part = _STEP_PART.fullmatch(name)
    return part[1] if part else None


def marks_a_model(name: str) -> bool:
    return name in (MANIFEST, *WEIGHT_FILES, *ADAPTER_FILES) or bool(step_of(name))


def is_only_text(name: str) -> bool:
    """Templates, their files, notes and editors' backups of them. No weight depends on one."""
    is_text = re.search(r"\.(toml|jinja|md|txt|csv|jsonl|ndjson|xlsx|png|jpe?g|gif|webp)\b", name)
    return name == CORPUS_FILE or bool(
        is_text and not (name.endswith("merges.txt") or step_of(name))
    )


def is_archive(name: str) -> bool:
    return name.lower().endswith(ARCHIVE_SUFFIXES) and not name.startswith(".")


def is_litter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "lost+found")
