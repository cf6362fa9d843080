"""Repeats a refusal while the gate has said that it stands, before Flask sees the request.

The threads of a step move in lockstep, so whatever a refusal costs is taken from them all. A
request that differs in anything that access or the error's form depend on goes the usual way.
"""

import io
import json
import time
from collections.abc import Iterable
from typing import Any, NamedTuple
from urllib.parse import parse_qsl
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from flask import Response, g, request

from gpt2run.engine.types import Outlook
from gpt2run.web.http.request_log import RequestRecord

MOST_SECONDS = 0.25  # Work can end sooner than was forecast, in another worker too.
MOST_KNOWN, MOST_BODY_BYTES = 1024, 2**13
_CALLER = (
    *("REQUEST_METHOD", "PATH_INFO", "HTTP_HOST", "HTTP_AUTHORIZATION", "HTTP_ORIGIN"),
    *("HTTP_REFERER", "HTTP_SEC_FETCH_SITE", "HTTP_SEC_FETCH_MODE"),
    *("HTTP_USER_AGENT", "HTTP_UPGRADE_INSECURE_REQUESTS"),
)
_LENGTHS = ("length", "max_completion_tokens", "max_tokens", "max_new_tokens")


class _Known(NamedTuple):
    until: float
    outlook: Outlook
    kind: tuple[object, bool]  # This is its model, and whether it has `inputs`.
    record: RequestRecord
    response: Response


class KnownRefusals:
    def __init__(self, app: WSGIApplication) -> None:
        self._app = app
        self._known: dict[tuple[object, ...], _Known] = {}

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if not (self._known and (known := self._answer(environ))):
            return self._app(environ, start_response)
        response = known.response
        start_response(response.status, response.headers.to_wsgi_list())
        known.record.repeat(response.status_code, environ)
        return [response.get_data()]

    def remember(self, response: Response) -> Response:
        """Flask calls this last, with the reply as it will be sent."""
        if outlook := g.get("outlook"):
            if len(self._known) >= MOST_KNOWN:
                self._known = {}
            until = time.monotonic() + min(outlook.seconds, MOST_SECONDS)
            copy = Response(response.get_data(), response.status, list(response.headers))
            key = _key(request.environ, outlook.any_client)
            self._known[key] = _Known(until, outlook, g.kind, g.record, copy)
        return response

    def forget(self, ended_early: bool) -> None:
        """A request has ended, which frees a place, and also time if it was early."""
        known = {} if ended_early else self._known.copy()
        self._known = {key: each for key, each in known.items() if each.outlook.deadline_s}

    def _answer(self, environ: WSGIEnvironment) -> _Known | None:
        found = (self._known.get(_key(environ, any_client)) for any_client in (False, True))
        standing = [each for each in found if each and time.monotonic() < each.until]
        if not standing or (fields := _peek(environ)) is None:
            return None
        return next((each for each in standing if _applies(each, fields)), None)


def kind_of(fields: dict[str, Any]) -> tuple[object, bool]:
    return str(fields.get("model"))[:256], "inputs" in fields


def _key(environ: WSGIEnvironment, any_client: bool) -> tuple[object, ...]:
    return (*map(environ.get, _CALLER), any_client or environ.get("REMOTE_ADDR"))


def _peek(environ: WSGIEnvironment) -> dict[str, Any] | None:
    """The fields of a small request in JSON. Its body can still be read afterwards."""
    size, query = int(environ.get("CONTENT_LENGTH") or 0), environ.get("QUERY_STRING", "")
    if size + len(query) > MOST_BODY_BYTES or "HTTP_TRANSFER_ENCODING" in environ:
        return None
    environ["wsgi.input"] = io.BytesIO(body := environ["wsgi.input"].read(size))
    try:
        return {**dict(parse_qsl(query)), **json.loads(body or b"{}")}
    except (ValueError, TypeError, RecursionError):
        return None


def _applies(known: _Known, fields: dict[str, Any]) -> bool:
    outlook = known.outlook
    if kind_of(fields) != known.kind or outlook.deadline_s is None:
        return kind_of(fields) == known.kind
    try:
        given = fields | (fields.get("parameters") or {})
        length = next((int(given[name]) for name in _LENGTHS if given.get(name) is not None), -1)
        deadline_s = int(fields["deadline_ms"]) / 1000
    except (KeyError, TypeError, ValueError, OverflowError):
        return False
    return length >= outlook.least_tokens and deadline_s <= outlook.deadline_s
