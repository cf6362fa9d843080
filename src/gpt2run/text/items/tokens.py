"""A link's token, which holds its item. docs/reference/formats.md promises this format."""

import base64
import hashlib
import hmac
import re
import zlib
from urllib.parse import unquote

import msgspec

from gpt2run.text.items.item import Item

VERSION = "1"
MOST_CHARACTERS = 7000  # Many proxies refuse a request line of more than 8 KB.
MOST_ITEM_BYTES = 2**15  # This bounds the time that an item takes to compress.
# Punctuation may follow it, as when it ends a sentence.
_TOKEN = re.compile(rf"({VERSION}([A-Za-z0-9_-]+)\.[A-Za-z0-9_-]{{43}})[\W_]{{0,8}}")


def write_token(item: Item, key: str) -> str | None:
    """None if the item is too large for a link."""
    if len(data := msgspec.json.encode(item)) > MOST_ITEM_BYTES:
        return None
    packed = base64.urlsafe_b64encode(zlib.compress(data, 9, wbits=-15)).decode().rstrip("=")
    token = _signed(VERSION + packed, key)
    return token if len(token) <= MOST_CHARACTERS else None


def read_token(text: str, key: str) -> Item | None:
    """None unless this key signed it, letter for letter."""
    found = _match(text)
    if found and hmac.compare_digest(found[1], _signed(VERSION + found[2], key)):
        return _unpacked(found[2])
    return None


def item_named_by(link: str) -> Item | None:
    """For an owner's own list of links. It checks no signature, so nothing may show this item."""
    found = _match(unquote(re.split(r"[?#]", link.strip())[0]).rstrip("/").rpartition("/")[2])
    return _unpacked(found[2]) if found else None


def _match(text: str) -> re.Match[str] | None:
    return _TOKEN.fullmatch(text) if len(text) <= MOST_CHARACTERS + 8 else None


def _signed(payload: str, key: str) -> str:
    from itsdangerous import Signer  # The runner reads templates, and signs nothing.

    signer = Signer(key, "gpt2run item", key_derivation="hmac", digest_method=hashlib.sha256)
    return signer.sign(payload).decode()


def _unpacked(packed: str) -> Item | None:
    try:
        compressed = base64.urlsafe_b64decode(packed + "==")
        data = zlib.decompressobj(wbits=-15).decompress(compressed, MOST_ITEM_BYTES)
        item = msgspec.json.decode(data, type=Item)
    except (ValueError, zlib.error, msgspec.DecodeError):
        return None
    return item if item.parts else None
