"""`/ui`: the files in page/, which need no build step and ask for nothing from elsewhere."""

from pathlib import Path

from flask import Response, redirect, request, send_from_directory
from werkzeug.wrappers import Response as AnyResponse

PAGE = Path(__file__).parents[1] / "page"
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def ui(name: str = "index.html") -> AnyResponse:
    if request.path == "/ui/":  # the page's links are relative, so that it works below any prefix
        return redirect("../ui")
    response: Response = send_from_directory(PAGE, name, max_age=0)
    response.direct_passthrough = False  # or the reply's closing would go unrecorded
    response.headers["Content-Security-Policy"] = POLICY
    return response
