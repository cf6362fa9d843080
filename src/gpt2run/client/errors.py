"""The error that a caller gets: one table from its code to a status, and one shape of JSON."""

import math
from typing import Self

from typing_extensions import TypedDict

from gpt2run.engine.types import Refusal

STATUSES = {
    "invalid_request": 400,
    "context_length_exceeded": 400,
    "deadline_impossible": 400,
    "invalid_api_key": 401,
    "origin_not_allowed": 403,
    "not_live": 403,
    "not_found": 404,
    "model_not_found": 404,
    "method_not_allowed": 405,
    "request_timeout": 408,
    "body_too_large": 413,
    "url_too_long": 414,
    "overloaded": 429,
    "rate_limited": 429,
    "headers_too_large": 431,
    "client_left": 499,
    "internal_error": 500,
    "shutting_down": 503,
    "unavailable": 503,
    "model_unavailable": 503,
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_PARAMS = {"deadline_impossible": "deadline_ms", "model_not_found": "model"}


class ErrorDetail(TypedDict):
    message: str
    type: str
    param: str | None
    code: str


class Error(TypedDict):
    error: ErrorDetail


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        code: str = "invalid_request",
        retry_after_s: float | None = None,
    ) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, STATUSES[code]
        self.headers: dict[str, str] = {}
        if retry_after_s is not None:
            self.headers["Retry-After"] = str(max(1, math.ceil(retry_after_s)))
        if code == "model_unavailable" or (retry_after_s or 0) > 60:
            self.headers["x-should-retry"] = "false"  # or OpenAI's client retries by itself

    @classmethod
    def of(cls, refusal: Refusal) -> Self:
        param = refusal.param or _PARAMS.get(refusal.code)
        return cls(refusal.message, param, refusal.code, refusal.retry_after_s)

    def body(self) -> Error:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {
            "error": {
                "message": str(self),
                "type": "server_error" if self.status >= 500 else kind,
                "param": self.param,
                "code": self.code,
            }
        }
