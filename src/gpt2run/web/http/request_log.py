"""One request from arrival to its single outcome, which goes to the log and the metrics."""

import logging
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from flask import Response, g, request
from werkzeug.datastructures import Headers

from gpt2run.client.channel import tell
from gpt2run.web.http.budget import Account
from gpt2run.wire import Answered

log = logging.getLogger("gpt2run.request")

_UNRECORDED = ("health", "ready", "metrics")


@dataclass
class RequestRecord:
    route: str
    method: str
    trace: dict[str, Any]
    account: Account
    arrived_at: float = field(default_factory=time.monotonic)
    outcome: str = "ok"
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self.arrived_at

    def record(self, status: int) -> None:
        self.account.close()
        seconds = self.elapsed_s
        tell(Answered(self.route, self.outcome, seconds))
        http = {"requestMethod": self.method, "requestUrl": self.route, "status": status}
        fields = {"httpRequest": http | {"latency": f"{seconds:.3f}s"}, "outcome": self.outcome}
        details = "".join(f" {name}={value!r}" for name, value in self.details.items())
        log.log(
            logging.ERROR if status >= 500 else logging.INFO,
            "%s %s %d %s %.0f ms%s",
            *(self.method, self.route, status, self.outcome, seconds * 1000, details),
            extra={"fields": fields | self.details | self.trace},
        )


def current() -> RequestRecord:
    record: RequestRecord = g.record
    return record


def begin() -> None:
    # The rule and not the URL, which is the user's text and may hold a prompt.
    route = request.url_rule.rule if request.url_rule else "unknown"
    account = getattr(request.environ["wsgi.input"], "account", None) or Account()
    g.record = RequestRecord(route, request.method, trace_fields(request.headers), account)


def end(response: Response) -> Response:
    """The record is made once the reply has been written, or the client has gone."""
    response.headers["X-Content-Type-Options"] = "nosniff"
    response.headers.setdefault("Cache-Control", "no-store")
    if request.endpoint not in _UNRECORDED:
        record, status = current(), response.status_code
        response.call_on_close(lambda: record.record(status))
    return response


def trace_fields(headers: "Mapping[str, str] | Headers") -> dict[str, Any]:
    """Cloud Logging's fields, from W3C's header or Google's older one, whose span is decimal."""
    standard = r"[0-9a-f]{2}-([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})"
    older = r"([0-9a-fA-F]{32})(?:/([0-9]{1,20}))?(?:;o=([01]))?"
    if found := re.fullmatch(standard, headers.get("Traceparent", "")):
        span, sampled = found[2], bool(int(found[3], 16) & 1)
    elif found := re.fullmatch(older, headers.get("X-Cloud-Trace-Context", "")):
        span, sampled = f"{int(found[2] or 0) % 2**64:016x}", found[3] == "1"
    else:
        return {}
    project = os.environ.get("GOOGLE_CLOUD_PROJECT")
    trace = f"projects/{project}/traces/{found[1]}" if project else found[1]
    values = {"trace": trace, "spanId": span, "trace_sampled": sampled}
    return {f"logging.googleapis.com/{name}": value for name, value in values.items()}
