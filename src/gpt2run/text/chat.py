"""How the turns of a chat are joined into one text."""

from msgspec import Struct


class Chat(Struct, frozen=True, forbid_unknown_fields=True):
    """A template's `[chat]`: the text of a turn in each role, around `{content}`."""

    system: str = "{content}\n\n"
    user: str = "User: {content}\n"
    assistant: str = "Assistant: {content}\n"
