"""Marks on a row, a turn or a part that say whether to train on it."""

import math
import re
from collections.abc import Mapping
from typing import Any

MARKS = ("switch", "inverse_switch", "weight", "token_mask")

_WORDS = dict.fromkeys(("true", "yes", "y", "on"), True) | dict.fromkeys(("false", "no", "n", "off"), False)
_BAD = ("bad", "wrong", "incorrect", "rejected", "undesirable")


def read_mark(meaning: str, value: Any) -> bool:
    """Tells whether a mark says to train.
    A ValueError completes "the mark ...", where it asks for something else than all or nothing."""
    text = str(value).strip().lower()
    number = float(_WORDS[text]) if text in _WORDS else _number(text)
    if meaning == "verdict":
        if text in _BAD or (text != "false" and number is not None and number <= 0):
            raise ValueError(f"is {text}, which may mark a bad response (that would be `false`) or name a class")
        return text != "false"
    if re.match(r"[\[(]\s*(-?\d|true|false|\{)", text):
        raise ValueError("marks single tokens or stretches, and rayrl trains on whole replies")
    if meaning == "token_mask" or (meaning == "weight" and number is None):
        return True  # such as tags in `labels`, or "70 kg"
    if number not in (0, 1):
        raise ValueError(
            f"is {text:.40}, and rayrl trains on a reply either in full (1, true) or not at all (0, false)"
        )
    return bool(number) != (meaning == "inverse_switch")


def is_trained(turn: Mapping[str, Any]) -> bool:
    """Tells whether to train on a turn from `read_conversation`,
    which writes every mark against training as `train: False`."""
    return turn.get("train") is not False


def _number(text: str) -> float | None:
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return None
    return None if math.isnan(number) else number
