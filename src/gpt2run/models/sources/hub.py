"""Downloads a model from the Hugging Face hub into its usual cache."""

import glob
import logging
import os
import re
import sys
from pathlib import Path, PurePosixPath
from typing import Any

from gpt2run.console.wording import excerpt
from gpt2run.errors import UserError
from gpt2run.models.filenames import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    AITEXTGEN_FILES,
    CHAT_TEMPLATE_FILE,
    NANOGPT_FILE,
    is_archive,
)
from gpt2run.models.formats.architectures import require_supported
from gpt2run.models.rule_files import TEMPLATE_NAMES
from gpt2run.models.text_files import read_json
from gpt2run.text.filenames import CORPUS_FILE
from gpt2run.text.template_file import named_files

STOCK_MODEL = "openai-community/gpt2"
# The names that gpt-2-simple's users know the stock models by.
_STOCK_SIZES = {
    "117M": STOCK_MODEL,
    "124M": STOCK_MODEL,
    "345M": f"{STOCK_MODEL}-medium",
    "355M": f"{STOCK_MODEL}-medium",
    "774M": f"{STOCK_MODEL}-large",
    "1558M": f"{STOCK_MODEL}-xl",
}
# No other GPT-2 on the hub goes by a name without an owner.
_OWNERLESS = (*_STOCK_SIZES, "gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl", "distilgpt2")
# The usual names of folders, steps and files. On the hub, such a model would be a stranger's.
_USUAL_PATH = re.compile(
    r"(checkpoint|model|trained_model|bundle|export|out|output|result|run|build)s?/.*"
    r"|.*/(run\d+|(model|best|checkpoint)-\d+|.*\.(pt|bin|safetensors|index|ckpt))",
    re.IGNORECASE,
)
_TOKENIZER = ["tokenizer.json", "vocab.json", "merges.txt", "tokenizer_config.json"]
_SMALL_FILES = [
    *("config.json", "generation_config.json", "added_tokens.json", "special_tokens_map.json"),
    *(CHAT_TEMPLATE_FILE, *TEMPLATE_NAMES, CORPUS_FILE),
    *(*_TOKENIZER, *AITEXTGEN_FILES, ADAPTER_CONFIG, *ADAPTER_FILES),
]
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*", NANOGPT_FILE)


def looks_like_hub_name(source: str) -> bool:
    """`owner/model` or a stock name. With `@revision`, also a name that could be a path."""
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(@[\w./-]+)?", source, re.ASCII):
        return False
    if "@" in source or source in _OWNERLESS:
        return True
    owner, _, model = source.partition("/")
    could_be_a_path = is_archive(model) or _USUAL_PATH.fullmatch(source) or os.path.isdir(owner)
    return bool(model) and not could_be_a_path


def download_model(name: str) -> Path:
    """Fetches one copy of the weights, though a repository often holds several formats."""
    repository = _STOCK_SIZES.get(name, name)
    failure = f"there is no file or folder {name}, and the hub did not give a model of that name"
    if (config := _download(repository, ["config.json"], failure) / "config.json").exists():
        require_supported(read_json(config, "a model's configuration"), f"{name}'s config.json")
    for pattern in _WEIGHTS:
        folder = _download(repository, [*_SMALL_FILES, pattern], failure)
        if any(folder.glob(pattern)):
            break
    if not any(folder.glob(pattern)) and not (folder / ADAPTER_CONFIG).exists():
        raise UserError(f"{name} on the hub has no model.safetensors, pytorch_model.bin or adapter")
    template = next(filter(Path.exists, (folder / name for name in TEMPLATE_NAMES)), None)
    for named in named_files(template.read_bytes() if template else b"").values():
        _download_named_file(repository.partition("@")[0], folder, named)
    return folder


def repository_of(folder: Path) -> str | None:
    """The name on the hub of a folder in the hub's cache."""
    kind, *name = folder.absolute().parent.parent.name.split("--")
    return "/".join(name) if kind == "models" and name else None


def cached_config(name: str) -> Path | None:
    """A model's config.json, if it was downloaded before."""
    from huggingface_hub import try_to_load_from_cache

    repository, _, revision = name.partition("@")
    found = try_to_load_from_cache(repository, "config.json", revision=revision or None)
    return Path(found) if isinstance(found, str) else None


def download_stock_tokenizer() -> Path:
    failure = "cannot download GPT-2's tokenizer; put encoder.json and vocab.bpe beside the weights"
    return _download(STOCK_MODEL, _TOKENIZER, failure)


def _download_named_file(repository: str, snapshot: Path, name: str) -> None:
    """One that the template names. A stranger's template may name none on this machine."""
    path = PurePosixPath(name)
    inside = not name.startswith(("/", "~")) and ".." not in path.parts
    if inside and not (snapshot / path).is_file():
        commit, failure = snapshot.name, f"cannot download {excerpt(name)} from {repository}"
        _download(f"{repository}@{commit}", [glob.escape(str(path))], failure)
    if not (inside and (snapshot / path).is_file()):
        raise UserError(
            f"the template of {repository} names {excerpt(name)}, which is not in that "
            "repository; upload that file beside the template, and give only its name"
        )


def _bound_waiting(request: Any) -> None:
    """The client would wait for ever for a listing. After a timeout it uses its cache."""
    from huggingface_hub.constants import HF_HUB_DOWNLOAD_TIMEOUT as MOST_S

    timeouts = request.extensions["timeout"]
    request.extensions["timeout"] = {phase: each or MOST_S for phase, each in timeouts.items()}


def _download(name: str, patterns: list[str], failure: str) -> Path:
    from huggingface_hub import get_session, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if _bound_waiting not in (hooks := get_session().event_hooks["request"]):
        hooks.append(_bound_waiting)
    repository, _, revision = name.partition("@")
    try:
        return Path(
            snapshot_download(repository, revision=revision or None, allow_patterns=patterns)
        )
    except Exception as error:  # the client raises its own, its transport's and the system's
        reason = str(error).strip().split("\n")[0] or type(error).__name__
        raise UserError(f"{failure} ({reason})") from None
