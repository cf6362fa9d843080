"""Turns whatever a route raised into a JSON error, or for a person into a plain page."""

import logging

from flask import Response, g, jsonify, request
from werkzeug.exceptions import HTTPException, MethodNotAllowed

from gpt2run.client.channel import ClientLeft, RunnerGone
from gpt2run.client.errors import ApiError
from gpt2run.dialects.base import Dialect
from gpt2run.engine.types import Refused
from gpt2run.web.rendering import Site, render

log = logging.getLogger(__name__)


def api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case Refused(refusal=refusal):
            return ApiError.of(refusal)
        case RunnerGone():
            return ApiError(str(error), code="unavailable", retry_after_s=1)
        case ClientLeft():
            return ApiError("the client closed the connection", code="client_left")
        case MethodNotAllowed(valid_methods=methods):
            allowed = ", ".join(sorted(methods or ()))
            wrong = ApiError(f"this route takes {allowed}", code="method_not_allowed")
            wrong.headers["Allow"] = allowed
            return wrong
        case HTTPException(code=404):
            return ApiError("there is no such route; text comes from /generate", code="not_found")
        case HTTPException(code=int(status)) if status < 500:
            return ApiError(error.description or error.name)
    log.error("a request failed", exc_info=error)
    return ApiError("the server failed; its log has the cause", code="internal_error")


def error_response(error: Exception) -> Response:
    failure = api_error(error)
    g.record.outcome = failure.code
    if isinstance(error, Refused) and "kind" in g:
        g.outlook = error.refusal.outlook
    if request.endpoint in ("item", "gallery"):
        kind = "missing" if failure.status < 429 else "away"
        return render("message", Site(), failure.status, kind=kind)
    status, body = g.get("dialect", Dialect).error(failure)
    response = jsonify(body)
    response.status_code = status
    response.headers.update(failure.headers)
    return response
