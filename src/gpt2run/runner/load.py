"""From the settings to the models that may be served, with the first of them warm."""

import logging
import re
from typing import TYPE_CHECKING

from gpt2run.errors import UserError
from gpt2run.host import machine
from gpt2run.models.memory import MemoryBudget
from gpt2run.models.sources import resolve
from gpt2run.models.sources.archive import SUFFIXES
from gpt2run.settings import Settings

if TYPE_CHECKING:
    from gpt2run.runner.catalogue import Catalogue

log = logging.getLogger(__name__)


def load(settings: Settings) -> "Catalogue":
    # Importing TensorFlow takes seconds and most of a small limit, so these checks come first.
    room = MemoryBudget.on_host(machine.memory_limit(), settings.workers)
    room.require(0, "the server, before any model,")
    named = model_sources(settings)
    first = next(iter(named.values()))
    if not first.startswith("gs://"):
        resolve.fetch(first, download=False)

    from gpt2run.runner.catalogue import Catalogue

    catalogue = Catalogue(named, settings, room)
    log.info(
        "Loaded %(source)s: %(precision)s on the %(device)s (%(kernels)s), %(threads)d threads, "
        "batches of up to %(max_batch)d",
        catalogue.facts,
    )
    return catalogue


def model_sources(settings: Settings) -> dict[str, str]:
    """By name, the default first."""
    pairs = settings.named_models()
    if not pairs and not settings.models_dir:
        pairs = [(None, resolve.default_source())]
    named: dict[str, str] = {}
    for name, source in pairs:
        name = name or _name_of(source)
        if name in named:
            raise UserError(f"two models are named {name}; give each as --model NAME=SOURCE")
        named[name] = source
    listed = resolve.models_in(settings.models_dir) if settings.models_dir else {}
    return named | {name: source for name, source in listed.items() if name not in named}


def _name_of(source: str) -> str:
    last = source.rstrip("/").rpartition("/")[2]
    stem = next((last[: -len(end)] for end in SUFFIXES if last.lower().endswith(end)), last)
    return re.sub(r"[^\w.-]+", "-", stem).strip(".-") or "model"
