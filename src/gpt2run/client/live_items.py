"""Makes an item of each text that a request under a template has finished."""

import logging
from collections import defaultdict
from typing import NamedTuple

from gpt2run.client.fields import template_values
from gpt2run.client.links import Links
from gpt2run.client.request import Request
from gpt2run.client.served_models import ServedModel
from gpt2run.engine.types import Update
from gpt2run.text.items.item import Item, make_item

log = logging.getLogger(__name__)


class LinkedItem(NamedTuple):
    item: Item
    link: str | None


class LiveItems:
    def __init__(
        self, request: Request, model: ServedModel, links: Links, log_prompts: bool
    ) -> None:
        self._request, self._model = request, model
        self._links, self._log_prompts = links, log_prompts
        self._texts: defaultdict[int, list[str]] = defaultdict(list)

    def add(self, update: Update) -> LinkedItem | None:
        """The item, if this update finishes one."""
        request, template = self._request, self._model.template
        prompt = request.prompts[update.index // request.samples]
        # With a bias, a caller could dictate the text and have it signed as the model's.
        is_steered = request.common.logit_bias or request.last_tokens
        if not template or not isinstance(prompt, str) or is_steered:
            return None
        self._texts[update.index] += update.shown.texts
        if not update.finish:
            return None
        text, is_cut = "".join(self._texts.pop(update.index)), bool(update.shown.stop)
        if template.has_an_end:
            is_whole = update.finish == "stop" and not is_cut
        else:
            is_whole = update.finish in ("stop", "length")
        if not (is_whole and text.strip()):
            return None
        values = template.accept(template_values(template, prompt, request.values))
        item = make_item(self._model.card.name, template, values, update.shown.fields or {}, text)
        is_taken_back = item.id in template.withdrawn  # The runner has held it to the bans.
        made = LinkedItem(item, None if is_taken_back else self._links.to(item))
        self._log(made)
        return made

    def _log(self, made: LinkedItem) -> None:
        """A link holds a visitor's words, and the model's own text may repeat them."""
        fields = {"item": made.item.id}
        if self._log_prompts or not made.item.has_visitors_words:
            fields |= {"title": made.item.title} | ({"link": made.link} if made.link else {})
        words = "".join(f" {name}={value!r}" for name, value in fields.items())
        log.info("Made%s", words, extra={"fields": fields})
