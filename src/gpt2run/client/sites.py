"""What each model's site shows of its owner's files, and which items it still stands by."""

from gpt2run import wire
from gpt2run.client.channel import ask
from gpt2run.client.errors import ApiError
from gpt2run.client.gallery import Gallery
from gpt2run.client.served_models import ServedModel, ServedModels
from gpt2run.text.filenames import IMAGE_FILE, ITEMS_FILE
from gpt2run.text.items.item import Item
from gpt2run.text.items.withdrawal import is_withdrawn
from gpt2run.text.template import Template

GALLERIES_KEPT = 4


def require_live(model: ServedModel) -> None:
    if model.template and not model.template.site.live:
        message = "this site writes nothing new; its items are at /items and /items/random"
        raise ApiError(message, code="not_live")


class Sites:
    """The runner holds the files, so a start sends none to a worker."""

    def __init__(self, models: ServedModels) -> None:
        self._models = models
        self._galleries: dict[str, Gallery] = {}

    def gallery(self, name: str, template: Template | None) -> Gallery:
        if not (template and template.site.items):
            raise ApiError("this model's template names no [page] items", code="not_found")
        if not (gallery := self._galleries.get(name)):
            gallery = Gallery(name, template, _file(name, ITEMS_FILE))
            self._galleries = dict([*self._galleries.items(), (name, gallery)][-GALLERIES_KEPT:])
        return gallery

    def image(self, model: ServedModel) -> bytes:
        if not (model.template and model.template.site.image):
            raise ApiError("this model's template names no [page] image", code="not_found")
        return _file(model.card.name, IMAGE_FILE)

    def home_of(self, item: Item) -> ServedModel:
        """The model that made it, or if that is gone, the default one."""
        return self._models.get(item.model if item.model in self._models.templates() else "")

    def has_taken_back(self, item: Item, home: ServedModel) -> bool:
        """An item whose model is gone must pass the rules of every model that is known."""
        name, template = home.card.name, home.template
        if template and not template.site.live and item not in self.gallery(name, template):
            return True
        templates = [template] if name == item.model else self._models.templates().values()
        return any(is_withdrawn(item, each) for each in templates if each)


def _file(model: str, name: str) -> bytes:
    return ask(wire.ReadPageFile(model, name), wire.PageFile).data
