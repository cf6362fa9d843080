"""The Flask app: its routes, and what every reply has in common."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from flask import Flask
from flask_cors import CORS
from werkzeug.middleware.proxy_fix import ProxyFix

from gpt2run.client.links import Links
from gpt2run.client.served_models import ServedModels
from gpt2run.client.sites import Sites
from gpt2run.dialects.base import Json
from gpt2run.dialects.generate import LENGTH, GenerateRequest
from gpt2run.settings import Settings
from gpt2run.text.least_rate import require_rate_for_an_item
from gpt2run.web.http import request_log
from gpt2run.web.http.access import Access
from gpt2run.web.http.errors import error_response
from gpt2run.web.http.known_refusals import KnownRefusals
from gpt2run.web.routes import generation, probes, to_page, tokenize, ui
from gpt2run.web.routes.items import ItemRoutes
from gpt2run.web.routes.models import info, list_models, one_model


def build_app(settings: Settings) -> Flask:
    app = Flask("gpt2run", static_folder=None)
    app.json.sort_keys = False  # type: ignore[attr-defined]
    app.url_map.strict_slashes = False
    app.wsgi_app = refusals = KnownRefusals(app.wsgi_app)  # type: ignore[method-assign]
    app.after_request(refusals.remember)  # The first to be registered is the last to run.
    if settings.trusted_proxies:
        app.wsgi_app = ProxyFix(app.wsgi_app, settings.trusted_proxies, x_proto=0)  # type: ignore[method-assign]
    listed = () if "*" in settings.allowed_origins else settings.allowed_origins
    CORS(
        app,
        origins=[re.compile(re.escape(o) + r"\Z") for o in listed] or "*",
        send_wildcard=not listed,
        expose_headers=["Retry-After"],
        max_age=3600,
    )
    models, links = ServedModels(settings), Links(settings.link_key)
    app.before_request(request_log.begin)
    app.before_request(partial(to_page.redirect_a_browser, models))
    app.before_request(Access(settings).check)
    app.after_request(request_log.end)
    app.after_request(to_page.link_to_the_page)
    app.register_error_handler(Exception, error_response)

    app.extensions["gpt2run.models"] = models
    app.extensions["gpt2run.warm_up"] = partial(_warm_up, models, links, settings)
    GenerateRequest.parse({})  # builds its validator once, for every worker to inherit
    serve = generation.Generator(models, refusals, links, settings.log_prompts).serve
    sites = Sites(models)
    items = ItemRoutes(models, sites, links)
    pages = ui.Pages(models, sites, links, is_private=bool(settings.api_keys))

    def route(name: str, view: Callable[..., Any], methods: str, *paths: str) -> None:
        for path in paths or [f"/{name}"]:
            app.add_url_rule(path, name, view, methods=methods.split())

    either = generation.generate_or_hugging_face
    route("generate", partial(serve, either), "GET POST", "/", "/generate")
    route(
        "generate_stream",
        partial(serve, "dialects.hugging_face:TextGeneration", stream=True),
        "POST",
    )
    route("hosted", partial(serve, generation.hugging_face), "POST", "/models/<path:model>")
    route("v1/completions", partial(serve, "dialects.completions:Completions"), "POST")
    route("v1/chat/completions", partial(serve, "dialects.chat:Chat"), "POST")
    route("v1/responses", generation.refuse_responses, "POST")
    route("info", partial(info, models), "GET")
    route("v1/models", partial(list_models, models), "GET")
    route("model", partial(one_model, models), "GET", "/v1/models/<path:name>")
    route("tokenize", partial(tokenize.tokenize, models), "POST")
    route("detokenize", partial(tokenize.detokenize, models), "POST")
    route("health", probes.health, "GET")
    route("ready", probes.ready, "GET")
    route("metrics", probes.metrics, "GET")
    route("openapi", _openapi, "GET", "/openapi.json")
    route("items", items.listing, "GET")
    route("items/random", items.random, "GET")
    route("item", pages.item, "GET", "/i", "/i/<path:token>")
    route("gallery", pages.gallery, "GET")
    route("ui", pages.main, "GET")
    route("ui/file", ui.file, "GET", "/ui/<name>")
    route("ui/image", pages.image, "GET")
    route("ui/random", items.random_for_the_page, "GET")
    route("ui/generate", partial(serve, "web.page_dialect:ForThePage"), "POST")
    return app


def _warm_up(models: ServedModels, links: Links, settings: Settings) -> None:
    """The master calls this once the default model is warm. Workers inherit what it makes."""
    model = models.get()
    if template := model.template:
        _ = template.bans, links.key
        length = model.capped(LENGTH)
        require_rate_for_an_item(
            settings.rate_limit, template, model.tokenizer, model.card.n_ctx, length
        )


def _openapi() -> Json:
    from gpt2run.web.routes.openapi import document  # which imports every dialect

    return document()
