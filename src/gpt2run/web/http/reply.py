"""Writes a JSON reply. A large one goes out piece by piece, and is never whole in memory."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from flask import Response

from gpt2run.web.http import request_log
from gpt2run.web.http.budget import give_way


def compact(value: object) -> str:
    """In ASCII, since some clients split lines at U+2028 and its kin."""
    return json.dumps(value, separators=(",", ":"), default=list)


def json_reply(fields: Mapping[str, Any] | list[Any]) -> Response:
    """A field that is an iterator is written as a list."""
    if request_log.current().account.large and not isinstance(fields, list):
        return Response(_pieces(fields), mimetype="application/json")
    return Response(compact(fields) + "\n", mimetype="application/json")


def _pieces(fields: Mapping[str, Any]) -> Iterator[str]:
    for number, (name, value) in enumerate(fields.items()):
        head = f'{"," if number else "{"}"{name}":'
        if not isinstance(value, Iterator):
            yield head + compact(value)
            continue
        yield head + "["
        for index, each in enumerate(value):
            yield "," * bool(index) + compact(each)
            give_way()
        yield "]"
    yield "}\n"
