"""`/v1/models` and `/info`: the models, and what a form needs to know of their templates."""

from flask import Response, jsonify

from gpt2run import __version__
from gpt2run.client.errors import ApiError
from gpt2run.client.fields import MOST_LOGPROBS, MOST_SAMPLES, MOST_STOPS
from gpt2run.client.served_models import ServedModels
from gpt2run.console.wording import excerpt
from gpt2run.dialects.base import Json
from gpt2run.engine.types import Refused
from gpt2run.text.items.item import as_label
from gpt2run.text.restrictions import restrictions_of, without_hashes
from gpt2run.text.template import Bounds, Page, Template
from gpt2run.web.http.body import client_socket
from gpt2run.web.rendering import title_of


def list_models(models: ServedModels) -> Response:
    listed = [_listing(name, template) for name, template in models.templates().items()]
    return jsonify(object="list", data=listed)


def one_model(models: ServedModels, name: str) -> Response:
    """Waits for the model, since a template may travel with it."""
    names = list(templates := models.templates())
    if len(names) > 1 and name not in names:
        raise ApiError(f"there is no model {excerpt(name)}", "model", "model_not_found")
    name = name if name in names else names[0]
    try:
        model = models.get(name, client_socket())
    except Refused:  # it is listed all the same, and a request to it says what is wrong
        return jsonify(_listing(name, templates[name]))
    rules = without_hashes(restrictions_of(model.template))
    more = {"max_length": model.max_length, "rules": rules, "chat": model.is_for_chat}
    return jsonify(_listing(name, model.template) | more)


def info(models: ServedModels) -> Response:
    """What TGI says of itself, for the default model."""
    card = models.get("", client_socket()).card
    return jsonify(
        model_id=card.name,
        model_pipeline_tag="text-generation",
        max_input_tokens=card.n_ctx - 1,
        max_input_length=card.n_ctx - 1,
        max_total_tokens=card.n_ctx,
        max_best_of=1,
        max_stop_sequences=MOST_STOPS,
        max_top_n_tokens=MOST_LOGPROBS,
        max_client_batch_size=MOST_SAMPLES,
        router="gpt2run",
        version=__version__,
    )


def _listing(name: str, template: Template | None) -> Json:
    """With what a form needs of a template. Its prompt, bans and refused values stay hidden."""
    listing: Json = {"id": name, "object": "model", "created": 0, "owned_by": "gpt2run"}
    if template:
        shown = ("default", "required", "allowed", "max_length")
        listing["template"] = {
            "takes_prefix": template.takes_prefix,
            "length": template.length,
            "has_end": bool(template.end),
            "page": _page(name, template.site),
            "sampling": None if template.sampling is None else _settable(template.sampling),
            "groups": template.groups,
            "fields": [
                {"name": field, "label": rule.label or as_label(field)}
                | {key: getattr(rule, key) for key in shown}
                for field, rule in template.fields.items()
            ],
        }
    return listing


def _page(model: str, page: Page) -> Json:
    shown = {
        key: getattr(page, key) for key in ("description", "button", "about", "accent", "live")
    }
    return {
        "title": page.title,
        "heading": title_of(model, page),
        "has_items": bool(page.items),
    } | shown


def _settable(table: dict[str, float | Bounds]) -> list[str]:
    return [name for name, rule in table.items() if isinstance(rule, Bounds)]
