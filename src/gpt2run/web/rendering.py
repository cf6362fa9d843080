"""Fills the files in views/. Jinja escapes every value, so text stays text, in attributes too."""

import functools
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode, urljoin

import jinja2
from flask import Response, request

from gpt2run.client.live_items import LinkedItem
from gpt2run.client.served_models import ServedModel
from gpt2run.dialects.base import Json
from gpt2run.text.items.item import as_label
from gpt2run.text.template import Page

POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
FILES = Path(__file__).with_name("page")


class Site(NamedTuple):
    """What a page says of its owner. The default says nothing."""

    title: str = "gpt2run"
    page: Page = Page()
    model: str = ""  # It is empty for the default model.
    makes_items: bool = False

    @classmethod
    def of(cls, model: ServedModel, is_default: bool) -> "Site":
        if not model.template:
            return cls()
        name, page = model.card.name, model.template.site
        return cls(title_of(name, page), page, "" if is_default else name, page.live)

    def path(self, route: str, /, **query: object) -> str:
        """Relative to this request, so that the site works below a path prefix."""
        query = {name: value for name, value in {"model": self.model, **query}.items() if value}
        return _top() + (f"{route}?{urlencode(query)}" if query else route)

    @property
    def image_url(self) -> str:
        """Previews need a whole address."""
        is_secure = request.headers.get("X-Forwarded-Proto", request.scheme).startswith("https")
        here = f"{'https' if is_secure else 'http'}://{request.host}{request.script_root}"
        return urljoin(here + request.path, self.path("ui/image"))


def title_of(model: str, page: Page) -> str:
    return page.title or as_label(model.replace("-", " "))


def render(view: str, site: Site, status: int = 200, **values: object) -> Response:
    html = _views().get_template(f"{view}.html").render(site=site, top=_top(), **values)
    return Response(html, status, {"Content-Security-Policy": POLICY}, mimetype="text/html")


def for_the_page(made: LinkedItem) -> Json:
    """The page shows the server's own markup, so an item looks the same wherever it is."""
    html = _views().get_template("card.html").render(item=made.item)
    return {"html": html, "text": made.item.text, "link": made.link}


def _top() -> str:
    return "../" * (request.path.count("/") - 1)


@functools.cache
def _views() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("views"))
    return jinja2.Environment(
        loader=loader, autoescape=True, auto_reload=False, trim_blocks=True, lstrip_blocks=True
    )
