"""`/health`, `/ready` and `/metrics`."""

from flask import Response, jsonify

from gpt2run import __version__
from gpt2run.client.channel import ask
from gpt2run.client.errors import ApiError
from gpt2run.wire import Exposition, Probe, Scrape, Status

PROBE_TIMEOUT_S = 2


def health() -> Response:
    """The runner answers. A stall needs no probe: the server then exits by itself."""
    ask(Probe(), Status, PROBE_TIMEOUT_S)
    return jsonify(status="ok")


def ready() -> Response:
    """The server takes requests. A full gate does not change that: it answers 429 itself."""
    status = ask(Probe(), Status, PROBE_TIMEOUT_S)
    if not status.accepting:
        raise ApiError("the server is shutting down", code="shutting_down")
    load = {"running": status.running, "waiting": status.waiting}
    return jsonify({"status": "ready", "version": __version__} | status.facts | load)


def metrics() -> Response:
    text = ask(Scrape(), Exposition).text
    return Response(text, content_type="text/plain; version=0.0.4; charset=utf-8")
