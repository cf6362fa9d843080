"""`/v1/models`: the models, and what a form needs to know of their templates."""

from flask import Response, jsonify

from gpt2run.client.errors import ApiError
from gpt2run.client.served_models import ServedModels
from gpt2run.console.wording import excerpt
from gpt2run.web.routes.dialect import Json


def list_models(models: ServedModels) -> Response:
    return jsonify(object="list", data=[_listing(models, name) for name in models.names()])


def one_model(models: ServedModels, name: str) -> Response:
    names = models.names()
    if len(names) > 1 and name not in names:
        raise ApiError(f"there is no model {excerpt(name)}", "model", "model_not_found")
    return jsonify(_listing(models, name if name in names else names[0]))


def _listing(models: ServedModels, name: str) -> Json:
    """With what a form needs of a template. Its prompt and refused values stay hidden."""
    listing: Json = {"id": name, "object": "model", "created": 0, "owned_by": "gpt2run"}
    if template := models.template(name):
        shown = ("label", "default", "required", "allowed", "max_length")
        listing["template"] = {
            "takes_prefix": template.takes_prefix,
            "length": template.length,
            "fields": [
                {"name": field} | {key: getattr(rule, key) for key in shown}
                for field, rule in template.fields.items()
            ],
        }
    return listing
