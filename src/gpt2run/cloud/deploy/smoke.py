"""Waits for a server, checks that it holds the expected model, and has it write some text.

It uses the standard library only, so that it runs in any image with a Python.
"""

import argparse
import http.client
import json
import os
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Mapping
from typing import Any

STARTING = (429, 500, 502, 503, 504)
# An identity token for Cloud Run, in a variable so that no list of processes shows it.
TOKEN_VARIABLE, TOKEN_HEADER = "IDENTITY_TOKEN", "X-Serverless-Authorization"


class Failed(Exception):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


def call(url: str, headers: Mapping[str, str], body: object = None) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode() if body else None)
    for name, value in {"Content-Type": "application/json", **headers}.items():
        request.add_unredirected_header(name, value)  # a redirect must not be handed a key
    try:
        with urllib.request.urlopen(request, timeout=300) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        raise Failed(f"{url} answered {error.code}: {error.read(300)!a}", error.code) from None
    except (OSError, http.client.HTTPException, ValueError) as error:
        raise Failed(f"{url} did not answer: {error}") from None


def require_ready(
    url: str, headers: Mapping[str, str], expected: Mapping[str, object], wait_s: float
) -> Any:
    """What /ready says, which must agree with each expected value that is not None."""
    give_up = time.monotonic() + wait_s
    while True:
        try:
            facts = call(f"{url}/ready", headers)
            break
        except Failed as failure:
            if failure.status not in (0, *STARTING) or time.monotonic() > give_up:
                raise
        time.sleep(0.2)
    for name, value in expected.items():
        if value is not None and facts.get(name) != value:
            raise Failed(f"expected the {name} {value}, but the server reports {facts.get(name)}")
    return facts


def require_text(url: str, headers: Mapping[str, str], fields: Mapping[str, object]) -> str:
    """A fine-tuned model may end any one text at once, but hardly all of them."""
    for seed in range(5):
        asked = {**fields, "length": 20, "include_prefix": False, "seed": seed}
        if text := call(f"{url}/generate", headers, asked)["text"]:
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
    if token := os.environ.get(TOKEN_VARIABLE):
        headers[TOKEN_HEADER] = f"Bearer {token}"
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
