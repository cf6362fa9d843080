"""Leads a person who opens the server's address to the page. Programs still get JSON."""

from flask import Response, redirect, request
from werkzeug.wrappers import Response as AnyResponse

PAGE = "ui"  # relative, so that it works below any prefix


def redirect_a_browser() -> AnyResponse | None:
    """Not by `Accept`, since some programs send `text/html` and read JSON. It needs no key."""
    navigates = request.headers.get("Sec-Fetch-Mode") == "navigate"
    bare = request.path == "/" and not request.query_string
    return redirect(PAGE) if navigates and bare and request.method in ("GET", "HEAD") else None


def link_to_the_page(response: Response) -> Response:
    if request.path in ("/", "/generate") and "text/html" in request.headers.get("Accept", ""):
        response.headers["Link"] = f'<{PAGE}>; rel="alternate"; type="text/html"'
    return response
