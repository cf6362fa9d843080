"""Which items an owner has taken back, by naming them or by banning their words."""

import re

from gpt2run.console.wording import excerpt
from gpt2run.text.items.item import ID_LETTERS, Item, Part
from gpt2run.text.items.tokens import item_named_by
from gpt2run.text.template import Template


def withdrawn_id(entry: str) -> str:
    """Raises `ValueError` for an entry of `withdrawn` that would take nothing back."""
    if re.fullmatch(f"[0-9a-f]{{{ID_LETTERS}}}", plain := entry.strip().lower()):
        return plain
    if item := item_named_by(entry):
        return item.id
    raise ValueError(
        f"in [page], `withdrawn` has {excerpt(entry)}, which is neither a whole link nor an item's "
        "id. To take back every item that has some words, add them to `banned`."
    )


def is_withdrawn(item: Item, template: Template) -> bool:
    if template.withdrawn and item.id in template.withdrawn:
        return True
    if not template.banned:
        return False

    def is_exempt(part: Part) -> bool:
        """The bans do not apply to what the template itself says today."""
        is_own = part.value in template.reply or any(
            template.offers(name, part.value) for name in template.fields
        )
        return part.author == "owner" and is_own and template.bans.occurs_in(part.value)

    texts = [" . " if is_exempt(part) else part.value for part in item.parts]
    return any(map(template.bans.occurs_in, ["".join(texts)] if item.is_prose else texts))
