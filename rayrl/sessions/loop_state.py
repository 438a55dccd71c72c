"""`run.state`, and the copy of it that the next checkpoint gets."""

from collections.abc import Mapping
from typing import Any

from rayrl.data import json_codec
from rayrl.errors import UserError


class LoopState:
    """A step that is given up is done again, so what the loop has changed within it is not kept."""

    def __init__(self) -> None:
        self.live: dict[str, Any] = {}
        self.kept: Any = {}  # encoded

    def keep(self) -> None:
        try:
            _require_plain_dicts(self.live)
            self.kept = json_codec.encode(self.live)
        except (TypeError, RecursionError) as error:
            raise UserError(
                f"run.state cannot go into a checkpoint: {error}. It takes JSON's types, tuples, sets and arrays."
            ) from None

    def copy_of_kept(self) -> dict[str, Any]:
        return json_codec.decode(self.kept)


def _require_plain_dicts(value: Any) -> None:
    """Refuses a defaultdict or the like, which would work until a resume had made it a dict."""
    if isinstance(value, Mapping) and type(value) is not dict:
        raise TypeError(f"a {type(value).__name__} would come back as a plain dict")
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        _require_plain_dicts(item)
