"""The site's key, and the links that it signs."""

import contextlib
import logging
import os
import secrets
import tempfile
from functools import cached_property
from pathlib import Path

from gpt2run.host.machine import on_a_platform
from gpt2run.settings import SHORTEST_LINK_KEY, variable
from gpt2run.text.items.item import Item
from gpt2run.text.items.tokens import read_token, write_token

log = logging.getLogger(__name__)


class Links:
    def __init__(self, given_key: str | None) -> None:
        self._given_key = given_key

    @cached_property
    def key(self) -> str | None:
        """A key that would not last would make links that break, so then there are none."""
        if self._given_key:
            return self._given_key
        try:
            if not on_a_platform():
                return _key_of_this_machine()
            reason = "every instance would need the same key"
        except (OSError, ValueError) as error:
            reason = f"no key can be kept here ({error})"
        log.warning(
            "Items get no links, because %s. Set %s to a secret that never changes, as "
            "`gpt2run deploy` does.",
            *(reason, variable("link_key")),
        )
        return None

    def to(self, item: Item) -> str | None:
        token = write_token(item, self.key) if self.key else None
        return token and f"/i/{token}"

    def open(self, token: str) -> Item | None:
        return read_token(token, self.key) if self.key else None


def _key_of_this_machine() -> str:
    """It is not in the cache folder, which people clear. The first process to write it wins."""
    folder = Path(os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share"))
    if not (path := folder / "gpt2run" / "link-key").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as draft:
            draft.write(secrets.token_hex(32).encode())
            os.fsync(draft.fileno())
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
                log.info(
                    "Made a key for items' links in %s. They open for as long as it is kept.", path
                )
    if len(key := path.read_text().strip()) < SHORTEST_LINK_KEY:
        raise ValueError(f"{path} holds no whole key")
    return key
