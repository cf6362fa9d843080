"""`/items` and `/items/random`: the owner's chosen items, for programs."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from flask import Response, jsonify, request

from gpt2run.client.errors import ApiError
from gpt2run.client.gallery import Gallery
from gpt2run.client.links import Links
from gpt2run.client.live_items import LinkedItem
from gpt2run.client.served_models import ServedModel, ServedModels
from gpt2run.client.sites import Sites
from gpt2run.console.wording import excerpt
from gpt2run.dialects.base import Json
from gpt2run.web.http.body import client_socket
from gpt2run.web.rendering import for_the_page

PER_PAGE = 30


class PageOfItems(NamedTuple):
    items: list[LinkedItem]
    page: int
    pages: int
    total: int


@dataclass(frozen=True)
class ItemRoutes:
    models: ServedModels
    sites: Sites
    links: Links

    def listing(self) -> Response:
        found = page_of(self._gallery(), self.links)
        return jsonify(found._asdict() | {"items": list(map(_as_json, found.items))})

    def random(self) -> Response:
        return jsonify(_as_json(self._random()))

    def random_for_the_page(self) -> Response:
        return jsonify(for_the_page(self._random()))

    def _gallery(self) -> Gallery:
        model = asked_model(self.models)
        return self.sites.gallery(model.card.name, model.template)

    def _random(self) -> LinkedItem:
        if not (item := self._gallery().random(request.args)):
            raise ApiError("there is no such item", code="not_found")
        return LinkedItem(item, self.links.to(item))


def asked_model(models: ServedModels) -> ServedModel:
    return models.get(request.args.get("model", "")[:256], client_socket())


def page_of(gallery: Gallery, links: Links) -> PageOfItems:
    rows, asked = gallery.rows(request.args), request.args.get("page") or "1"
    pages = max(1, math.ceil(len(rows) / PER_PAGE))
    if not (asked.isdecimal() and len(asked) < 10):
        raise ApiError(f"page: should be a whole number; got {excerpt(asked)}", "page")
    if not 1 <= (page := int(asked)) <= pages:
        raise ApiError(f"page: goes from 1 to {pages}; got {page}", "page", "not_found")
    items = map(gallery.item, rows[(page - 1) * PER_PAGE : page * PER_PAGE])
    linked = [LinkedItem(item, links.to(item)) for item in items]
    return PageOfItems(linked, page, pages, len(rows))


def _as_json(made: LinkedItem) -> Json:
    item, link = made
    shown = {"id": item.id, "title": item.title, "text": item.text, "fields": item.fields}
    return shown | ({"link": link} if link else {})
