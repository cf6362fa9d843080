"""Tells a dialogue model, such as DialoGPT, by what its export declares."""

import logging
import re
from pathlib import Path
from typing import Any

from gpt2run.models.formats.tokenizer_options import read_options, text_of
from gpt2run.models.text_files import read_text

log = logging.getLogger(__name__)

# A Jinja chat template that writes each message and then the end token, less its white space.
_END_AFTER_EACH = re.compile(
    r"\{%-?for(\w+)inmessages-?%\}"
    r"\{\{-?\1(\.content|\[.content.\])(-?\}\}\{\{-?|[+~])eos_token-?\}\}"
    r"\{%-?endfor-?%\}"
)


def declared_turn_marker(folder: Path, config: dict[str, Any], end_token: str) -> str:
    """What follows each turn, or nothing if the model was not trained on such turns."""
    options, file = read_options(folder), folder / "chat_template.jinja"
    template = read_text(file, "a chat template") if file.exists() else options.get("chat_template")
    tasks = config.get("task_specific_params")
    if not template:
        return end_token if isinstance(tasks, dict) and "conversational" in tasks else ""
    if isinstance(template, str) and _END_AFTER_EACH.fullmatch("".join(template.split())):
        return text_of(options.get("eos_token")) or end_token
    log.warning(
        "%s has a chat template in Jinja, which gpt2run does not run. To chat in that format, "
        "describe it under [chat] in a template.",
        folder,
    )
    return ""
