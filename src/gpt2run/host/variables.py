"""Finds variables in the environment that look like settings, and are not."""

import difflib
import logging
import os
import re
from collections.abc import Iterable

from gpt2run.errors import UserError

log = logging.getLogger(__name__)

PREFIX = "GPT2RUN_"
_OUR_VARIABLE = re.compile(r"GPT_?2[_-]?RUN_(.+)|GPT2_(API_?KEYS?)")
# Kubernetes sets these for each Service whose name starts with gpt2run.
_SERVICE_LINK = re.compile(r"(.*_)?SERVICE_(HOST|PORT.*)|(.*_)?PORT_\d+_.*|.+_PORT")
_MEANS_KEYS = re.compile(r"(.*_)?((API)?KEYS?|TOKEN|SECRETS?|PASSWORDS?|AUTH|BEARER)(_.*)?")


def check_unknown_variables(settings: Iterable[str], has_keys: bool) -> None:
    """A near miss is refused, and so is what may have been meant to lock the server."""
    known = [name.upper() for name in settings]
    for name in os.environ:
        ours = _OUR_VARIABLE.fullmatch(name.upper())
        if not ours or name.upper().removeprefix(PREFIX) in known:
            continue
        rest = ours[1] or ours[2]
        if rest.startswith("TEST_") or _SERVICE_LINK.fullmatch(rest):
            continue
        close = difflib.get_close_matches(rest, known, n=1, cutoff=0.75)
        if _MEANS_KEYS.fullmatch(rest) and not has_keys:
            close = ["API_KEYS"]
        if close:
            raise UserError(f"{name} is not a setting. Did you mean {PREFIX}{close[0]}?")
        close = difflib.get_close_matches(rest, known, n=1, cutoff=0.5)
        hint = f" Did you mean {PREFIX}{close[0]}?" if close else ""
        log.warning("%s is not a setting, and is ignored.%s", name, hint)
