"""Measures and cuts text by characters, which is far quicker than by tokens."""

import math
from collections.abc import Mapping
from typing import Any

from rayrl.images import PLACE

CHARS_PER_TOKEN = 32  # a text with more for each token that it may have is not worth tokenising
MAX_DEPTH = 64  # pickle, Ray, the logs and checkpoints all recurse
_CONTAINERS = (Mapping, list, tuple, set, frozenset)


def size_of(value: Any, most: float = math.inf) -> int:
    """Estimates the characters that it takes to write a value, stopping once they are over `most`.
    Raises ValueError if it is nested too deeply."""
    size, level = 0, [value]
    for _ in range(MAX_DEPTH):
        size += sum(len(each) for each in level if isinstance(each, (str, *_CONTAINERS)))
        if size > most or not (level := [item for each in level for item in _items(each)]):
            return size
    raise ValueError(f"A message, a tool call or a result is nested over {MAX_DEPTH} deep.")


def ends_of(observation: str, max_tokens: int) -> tuple[str, int]:
    """Cuts the middle out of a text that is far too long.
    Returns the rest, and how many characters were cut. Images then come first."""
    half, num_images = CHARS_PER_TOKEN * max_tokens // 2, observation.count(PLACE)
    if (num_gone := len(observation) - num_images - 2 * half) <= 0:
        return observation, 0
    text = observation.replace(PLACE, "")
    return PLACE * num_images + text[:half] + text[-half:], num_gone


def _items(value: Any) -> Any:
    if isinstance(value, Mapping):
        return [*value, *value.values()]
    return value if isinstance(value, _CONTAINERS) else ()
