"""Waits for a server, checks that it holds the expected model, and has it write some text.

It uses the standard library only, so that it runs in any image with a Python.
"""

import argparse
import http.client
import json
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Mapping
from typing import Any

STARTING = (429, 500, 502, 503, 504)


class Failed(Exception):
    def __init__(self, message: str, status: int = 0, code: object = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def call(url: str, headers: Mapping[str, str], body: object = None, method: str = "") -> Any:
    data = json.dumps(body).encode() if body else None
    request = urllib.request.Request(url, data, method=method or None)
    for name, value in {"Content-Type": "application/json", **headers}.items():
        request.add_unredirected_header(name, value)  # a redirect must not be handed a key
    try:
        with urllib.request.urlopen(request, timeout=300) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        reason, code = _explanation(error.read(2**16))
        raise Failed(f"{url} answered {error.code}: {reason}", error.code, code) from None
    except (OSError, http.client.HTTPException, ValueError) as error:
        raise Failed(f"{url} did not answer: {error}") from None


def _explanation(body: bytes) -> tuple[str, object]:
    """An error's message and its code. This server and Google's APIs both put them in `error`."""
    try:
        error = json.loads(body)["error"]
        return ascii(error["message"]), error.get("code")
    except (ValueError, KeyError, TypeError):
        return ascii(body[:300]), None


def require_ready(
    url: str,
    headers: Mapping[str, str],
    expected: Mapping[str, object],
    wait_s: float,
    settle_s: float = 0,
) -> Any:
    """What /ready says, which must agree with each expected value that is not None.

    For `settle_s`, an earlier revision may still answer, and a new permission may not hold yet.
    """
    started_at = time.monotonic()
    while True:
        try:
            return _require_facts(call(f"{url}/ready", headers), expected)
        except Failed as failure:
            patience_s = wait_s if failure.status in (0, *STARTING) else settle_s
            waited_s = time.monotonic() - started_at
            if waited_s >= patience_s:
                raise
        time.sleep(min(5, 0.2 + waited_s / 10))


def _require_facts(facts: Any, expected: Mapping[str, object]) -> Any:
    for name, value in expected.items():
        if value is not None and facts.get(name) != value:
            found = facts.get(name)
            raise Failed(f"expected the {name} {value}, but the server reports {found}", 200)
    return facts


def require_text(url: str, headers: Mapping[str, str], fields: Mapping[str, object]) -> str:
    """A fine-tuned model may end any one text at once, but hardly all of them."""
    model = urllib.parse.quote(str(fields.get("model", "")))
    for seed in range(5):
        asked = {**fields, "length": 20, "include_prefix": False, "seed": seed}
        try:
            text = call(f"{url}/generate", headers, asked)["text"]
        except Failed as failure:
            if failure.code != "not_live":
                raise
            text = call(f"{url}/items/random?model={model}", headers)["text"]
        if text:
            return str(text)
    raise Failed("/generate answered, but with no text")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--fingerprint", required=True, help="as `gpt2run prepare` printed it")
    parser.add_argument("--device", required=True, choices=["cpu", "gpu"])
    parser.add_argument("--precision", help="the arithmetic that the server must report")
    parser.add_argument("--host", help="the Host header, for a gateway")
    parser.add_argument("--wait-s", type=float, default=240)
    parser.add_argument("--ready-only", action="store_true", help="generate nothing")
    options = parser.parse_args()

    headers = {"Host": options.host} if options.host else {}
    expected = {name: getattr(options, name) for name in ("fingerprint", "device", "precision")}
    try:
        print(json.dumps(require_ready(options.url, headers, expected, options.wait_s)))
        if not options.ready_only:
            text = require_text(options.url, headers, {"prefix": "Once upon a time"})
            print(f"Generated: {text!a}")
    except Failed as failure:
        sys.exit(str(failure))


if __name__ == "__main__":
    main()
