"""Turns a chat's messages into one prompt, within its template's rules and the context."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import structs

from gpt2run.client.errors import ApiError
from gpt2run.client.fields import fill_template
from gpt2run.client.served_models import ServedModel
from gpt2run.text.chat import Chat, Role, latest_turns
from gpt2run.text.template import FieldError, Filled, Rule, Template


def chat_format(model: ServedModel) -> Chat:
    if not model.template:
        marker = model.tokenizer.turn_marker
        return Chat.ended_by(marker) if marker else Chat()
    if not model.template.chat:
        raise ApiError(
            "this model's template has no [chat], so it cannot chat. Send a prompt to "
            "/v1/completions (`client.completions.create`)."
        )
    return model.template.chat


def conversation(
    messages: Sequence[tuple[Role, str]], fields: Mapping[str, Any], model: ServedModel, room: int
) -> Filled:
    """The turns stand in the place of a template's prefix. The oldest go until `room` is enough."""
    chat, template = chat_format(model), model.template or Template()
    system, turns = "", []
    for role, content in _accepted(messages, chat, model):
        if role != "system":
            turns.append(chat.turn(role, content))
        elif content:
            system += chat.turn(role, content)
    own_fields = {name: rule for name, rule in template.fields.items() if name != "prefix"}
    around = fill_template(structs.replace(template, fields=own_fields), "", fields)
    for name, rule in own_fields.items():
        value = str(fields.get(name) or "")
        is_free = value != rule.default and not rule.allowed
        if is_free and any(marker.lower() in value.lower() for marker in chat.markers):
            raise ApiError(f"{name}: may not hold a turn marker", name)
    head, tail = around.head + system, around.tail + chat.cue
    room -= len(model.tokenizer.encode(head + tail))
    kept = latest_turns(turns, room, lambda turn: len(model.tokenizer.encode(turn, False)))
    return Filled(head, kept, tail, opening="")


def _accepted(
    messages: Sequence[tuple[Role, str]], chat: Chat, model: ServedModel
) -> list[tuple[Role, str]]:
    """A user's message is held to the prefix's rule, and every message to what that forbids."""
    template, tokenizer = model.template or Template(), model.tokenizer
    rule = template.fields.get("prefix", Rule())
    for_user, for_others = (
        Template(fields={"prefix": each}, banned=template.banned)
        for each in (rule, Rule(refused=rule.refused, refused_within=rule.refused_within))
    )
    ends = [tokenizer.decode([end_id]) for end_id in model.card.end_ids]
    markers = [*ends, *tokenizer.end_strings, template.end or "", *template.cut]
    accepted = []
    for number, (role, content) in enumerate(messages):
        check = for_user if role == "user" else for_others
        try:
            plain = chat.without_markers(content, markers)
            accepted.append((role, check.fill({"prefix": plain}).prefix))
        except ValueError as error:
            problem = str(error).partition(": ")[2] if isinstance(error, FieldError) else error
            raise ApiError(f"messages[{number}]: {problem}", "messages") from None
    return accepted
