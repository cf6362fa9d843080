"""Who may call: bearer keys and origins, and which client a request counts as."""

import hashlib
import hmac
import ipaddress

from flask import g, request

from gpt2run.client.errors import ApiError
from gpt2run.settings import Settings
from gpt2run.web.http.origins import require_allowed_origin

# A browser loads these without a key, and from any site's link.
PAGES = ("ui", "ui/file", "ui/image", "item", "gallery", "openapi")
OPEN_ENDPOINTS = ("health", "ready", *PAGES)


class Access:
    def __init__(self, settings: Settings) -> None:
        self._digests = [_digest(key.encode()) for key in settings.api_keys]
        self._settings = settings

    def check(self) -> None:
        """Sets `g.client`, or raises."""
        if request.endpoint != "health":
            require_allowed_origin(self._settings, is_a_page=request.endpoint in PAGES)
        if request.endpoint in OPEN_ENDPOINTS:
            return
        if request.method != "OPTIONS":  # a preflight carries no key
            g.client = self._key_name() if self._digests else _network(request.remote_addr or "")

    def _key_name(self) -> str:
        scheme, _, key = request.headers.get("Authorization", "").strip().partition(" ")
        # Digests have one length, and every one is compared, so the time says nothing of a key.
        given = _digest(key.strip().encode("latin-1", "replace"))
        matches = [hmac.compare_digest(given, digest) for digest in self._digests]
        if scheme.lower() == "bearer" and any(matches):
            return f"key {given.hex()[:32]}"  # the same on every instance
        problem = "this API key is not valid" if key else "an API key is needed"
        error = ApiError(f"{problem}; send `Authorization: Bearer KEY`", code="invalid_api_key")
        error.headers["WWW-Authenticate"] = "Bearer"
        raise error


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def _network(address: str) -> str:
    """An IPv6 client has a whole /64 to pick addresses from."""
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return "unknown"
    if isinstance(parsed, ipaddress.IPv6Address):
        return str(parsed.ipv4_mapped or ipaddress.ip_network((int(parsed), 64), strict=False))
    return address
