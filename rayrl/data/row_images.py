"""Puts a row's images into its messages, as TRL, verl and OpenRLHF each mean them. No image is opened yet."""

import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from rayrl.errors import UserError
from rayrl.images import PLACE, TAG, read_image, unwrapped
from rayrl.records import Image, Messages

from .messages import parsed


class UnreadImage:
    """An image as the row holds it, not yet opened.
    Its `repr` is the same for the same image, so prompts can be compared as text."""

    def __init__(self, given: Any, where: str) -> None:
        self._given, self._where = unwrapped(given), where

    def __repr__(self) -> str:
        return self._name

    @cached_property
    def _name(self) -> str:
        given = self._given
        if hasattr(given, "tobytes") and not getattr(given, "filename", None):
            given = given.tobytes()
        if not isinstance(given, bytes | bytearray) and len(given := str(getattr(given, "filename", given))) < 200:
            return given
        data = given.encode() if isinstance(given, str) else given
        return f"<{len(data):,} bytes, CRC {zlib.crc32(data):08x}>"

    def read(self, max_pixels: int) -> Image:
        file = self._where.rpartition(", ")[0]
        return read_image(self._given, max_pixels, folder=file.rpartition("/")[0])


def listed(cell: Any, where: str) -> list[Any]:
    """Returns the images in a cell, which may hold one, a list, or a list as text."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        cell = parsed(cell, f"{where}: the images")
    is_list = isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim == 1)
    return [each for each in (cell if is_list else [cell]) if unwrapped(each) is not None]


def with_images(
    prompt: str | Messages, responses: Sequence[str | Messages], cell: Any, has_column: bool, where: str
) -> dict[str, Any]:
    """Returns the row's `prompt` and `responses` with its images in them; nothing if it has none.
    Those of its column fill the parts and tags that lack one or, if there are none, lead the first user message."""
    pool = listed(cell, where)
    opening = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    turns = [*opening, *(turn for response in responses if isinstance(response, list) for turn in response)]
    turns = [turn for turn in turns if turn["role"] != "assistant"]
    has_own, has_tags = any(turn.get("images") for turn in turns), any(TAG in turn["content"] for turn in turns)
    if not (pool or has_own or (has_column and has_tags)):
        return {}
    num_own = sum(unwrapped(each) is not None for turn in turns for each in turn.get("images") or ())
    if not (has_own or has_tags):
        first = next((i for i, turn in enumerate(opening) if turn["role"] == "user"), None)
        opening = [turn | {"images": [None] * len(pool)} if i == first else turn for i, turn in enumerate(opening)]

    def filled(part: Messages, spare: Iterator[Any]) -> Messages:
        return [turn if turn["role"] == "assistant" else _filled(turn, spare, where, len(pool)) for turn in part]

    opening, rest, found = filled(opening, spare := iter(pool)), list(spare), []
    for response in responses or [""]:
        spare = iter(rest)
        found.append(response if isinstance(response, str) else filled(response, spare))
        if len(list(spare)) not in (0, num_own):  # as many as the messages hold themselves are copies of those
            raise UserError(f"{where}: the row has {len(pool)} images, and fewer {TAG} tags or image parts.")
    return {"prompt": opening, "responses": tuple(found[: len(responses)])}


def _filled(turn: dict[str, Any], spare: Iterator[Any], where: str, count: int) -> dict[str, Any]:
    own, content = turn.get("images") or [], turn["content"]
    if PLACE not in content:
        content = content.replace(TAG, PLACE) if TAG in content else PLACE * len(own) + content
    elif content.count(TAG) == len(own):  # the parts were added to text that had its tags
        content = content.replace(TAG, "")
    own = own or [None] * content.count(PLACE)
    given = [next(spare, None) if unwrapped(each) is None else each for each in own]
    if len(given) != content.count(PLACE) or any(each is None for each in given):
        raise UserError(
            f"{where}: the row's {TAG} tags or image parts do not match its images (its column has {count})."
        )
    return turn | {"content": content, "images": [UnreadImage(each, where) for each in given]} if given else turn
