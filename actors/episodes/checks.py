"""Checks what an episode's code or the model made, before it reaches the tokenizer, an engine or another actor."""

import json
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from rayrl.agents.sizes import size_of
from rayrl.data import json_codec
from rayrl.errors import Unusable
from rayrl.images import as_written
from rayrl.records import Messages

MAX_STOPS, MAX_STOP_CHARS = 64, 1000  # an engine looks for each after every token


def require_savable(messages: Messages) -> None:
    size_of(messages)
    json.dumps(json_codec.encode(as_written(messages)))


def wanted_tokens(options: Mapping[str, Any], most: int) -> int:
    wanted = options.get("max_completion_tokens") or options.get("max_tokens") or most
    if not isinstance(wanted, Integral) or wanted < 1:
        raise Unusable(f"`max_tokens` is {wanted!r:.80}, and no positive integer")
    return min(int(wanted), most)


def stop_strings(options: Mapping[str, Any]) -> list[str]:
    stop = [options["stop"]] if isinstance(options.get("stop"), str) else list(options.get("stop") or ())
    if len(stop) > MAX_STOPS or not all(isinstance(each, str) and len(each) <= MAX_STOP_CHARS for each in stop):
        raise Unusable(f"`stop` may be at most {MAX_STOPS} strings of up to {MAX_STOP_CHARS:,} characters")
    return [each.encode(errors="replace").decode() for each in stop]
