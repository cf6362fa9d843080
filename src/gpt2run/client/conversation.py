"""Turns a chat's messages into one prompt, within its template's rules and the context."""

import bisect
import functools

from gpt2run.client.errors import ApiError
from gpt2run.client.fields import fill_template, require_few_characters
from gpt2run.client.request import Conversation, Request
from gpt2run.client.served_models import ServedModel
from gpt2run.engine.types import common_length
from gpt2run.host.turns import in_turns
from gpt2run.text.chat import Chat, Role, latest_turns
from gpt2run.text.chat_template import ChatTemplate
from gpt2run.text.jinja_sandbox import TemplateFailed
from gpt2run.text.template import FieldError, Filled, Rule, Template


def in_own_format(
    asked: Conversation, chat: ChatTemplate, request: Request, model: ServedModel, room: int
) -> tuple[list[int], int]:
    """The ids that the model's own template gives, and the count of those before the first turn.

    The oldest turns go until `room` is enough. Templates expect a user's turn to come first.
    """
    param = request.name("prompt")
    messages = _accepted(asked, param, model)
    if model.template and any(isinstance(value, str) for value in asked.options.values()):
        name = "chat_template_kwargs"
        raise ApiError(f"{name}: this model's template allows no text in it", name)
    starts = [0, *(at for at, (role, _) in enumerate(messages) if role == "user" and at)]

    def system_before(start: int) -> list[tuple[Role, str]]:
        return [message for message in messages[:start] if message[0] == "system"]

    @functools.lru_cache(2)
    def ids_from(start: int) -> list[int]:
        kept = system_before(start) + messages[start:]
        return chat.encode(kept, asked.continues, asked.options)

    try:
        start = 0
        if len(ids_from(0)) > room:
            last = len(starts) - 1
            start = starts[
                bisect.bisect(starts, False, 0, last, key=lambda s: len(ids_from(s)) <= room)
            ]
        ids, head = ids_from(start), 0
        if request.common.memory or request.common.context_shift:
            other = chat.encode(
                [*system_before(len(messages)), ("user", "\0")], False, asked.options
            )
            head = common_length(ids, other, min(len(ids), len(other)))
    except TemplateFailed as error:
        raise ApiError(f"{param}: the model's chat template {error}", param) from None
    return ids, head


def in_plain_format(
    asked: Conversation, chat: Chat, request: Request, model: ServedModel, room: int
) -> Filled:
    """The turns stand in the place of a template's prefix. The oldest go until `room` is enough."""
    template = model.template or Template()
    messages = _accepted(asked, request.name("prompt"), model)
    system = "".join(chat.turn(role, text) for role, text in messages if role == "system" and text)
    turns = [chat.turn(role, text) for role, text in messages if role != "system"]
    cue, opening = chat.cue, ""
    if asked.continues:
        role, opening = messages[-1]
        cue, turns[-1] = "", chat.open_turn(role, opening)
    around = fill_template(template, None, request.values)
    for name, rule in template.fields.items():
        value = str(request.values.get(name) or "")
        is_free = not (rule.allowed or template.offers(name, value))
        if is_free and any(marker.lower() in value.lower() for marker in chat.markers):
            raise ApiError(f"{name}: may not hold a turn marker", name)
    head, tail = around.head + system, around.tail + cue
    room -= len(model.tokenizer.encode(head + tail))
    kept = latest_turns(turns, room, lambda turn: len(model.tokenizer.encode(turn, False)))
    return Filled(head, kept, tail, opening)


def _accepted(asked: Conversation, param: str, model: ServedModel) -> list[tuple[Role, str]]:
    """A user's message is held to the prefix's rule, and every message to what that forbids."""
    require_few_characters(param, (text for _, text in asked.messages))
    chat, template, tokenizer = model.chat, model.template or Template(), model.tokenizer
    for_user = template.fields.get("prefix", Rule())
    for_others = Rule(refused=for_user.refused, refused_within=for_user.refused_within)
    ends = [tokenizer.token_text(end_id) for end_id in model.card.end_ids]
    markers = [*ends, *tokenizer.end_strings, template.end or "", *template.cut]
    markers += tokenizer.special_tokens.values()
    accepted = []
    for number, (role, content) in enumerate(in_turns(asked.messages, lambda m: len(m[1]) + 64)):
        rule = for_user if role == "user" else for_others
        try:
            plain = chat.without_markers(content, markers) if isinstance(chat, Chat) else content
            template.require_harmless(param, plain := rule.accept(param, plain))
        except ValueError as error:
            problem = error.problem if isinstance(error, FieldError) else error
            raise ApiError(f"{param}[{number}]: {problem}", param) from None
        accepted.append((role, plain))
    return accepted
