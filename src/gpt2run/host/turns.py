"""Lets a worker's other requests in between the parts of a long computation."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
TURN_CHARACTERS = 2**13


def in_turns(texts: Iterable[T], size: Callable[[T], int]) -> Iterator[T]:
    """Checking and tokenizing block a worker, so it pauses after each few thousand characters."""
    since_a_pause = 0
    for text in texts:
        if (since_a_pause := since_a_pause + size(text)) > TURN_CHARACTERS:
            time.sleep(0.002)
            since_a_pause = 0
        yield text
