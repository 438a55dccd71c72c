"""The prompts that a loop makes up as it runs: text, messages, token ids or whole rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayrl.config.data import DataConfig
from rayrl.errors import Excluded, Unusable, UserError
from rayrl.models.chat import Chat
from rayrl.records import Prompt

from .screening import Screen
from .shapes import Kind, ShapeReader

SOURCE = "loop"


class GivenPrompts:
    """Reads and renders them as the run's data would be. `screen` knows the evaluation sets."""

    def __init__(self, config: DataConfig, kind: Kind, chat: Chat, screen: Screen, vocab_size: int) -> None:
        self._chat, self._screen, self.vocab_size = chat, screen, vocab_size
        self._rows = ShapeReader(config, kind, bool(chat.vision), for_training=False)
        self._bare = ShapeReader(DataConfig(), kind, bool(chat.vision), for_training=False)  # they have no columns

    def read(self, given: Any, id: int, to_train_on: bool = False) -> Prompt:
        """Returns the prompt. One that is `to_train_on` must suit the rewards; it raises Excluded if held out."""
        where = f"the loop's prompts, number {id}"
        if isinstance(given, Prompt):
            return replace(given, id=id)
        if _is_token_ids(given):
            token_ids = checked_token_ids(given, self.vocab_size, where).tolist()
            text = self._chat.tokenizer.decode(token_ids)
            return Prompt(id, 0, tuple(token_ids), text, text, source=SOURCE)
        if not isinstance(given, str | list | Mapping):
            raise UserError(f"A prompt is text, messages, token ids or a row of data, not {given!r:.80}.")
        reader, row = (self._rows, given) if isinstance(given, Mapping) else (self._bare, {"prompt": given})
        example = next(reader.read([(where, dict(row))], is_stream=True))
        screen = self._screen if to_train_on else Screen(self._screen.renderer, self._screen.room)
        try:
            prompt = screen.render(example, id, 0, SOURCE)
        except Unusable as reason:
            if to_train_on and isinstance(reason, Excluded):
                raise
            raise UserError(f"The loop's prompt {given!r:.80} cannot be used, because {reason}.") from None
        assert isinstance(prompt, Prompt)
        return prompt


def as_list_of_prompts(given: Any) -> list[Any]:
    """Returns `given` as a list, also if it is a single prompt."""
    given = given if isinstance(given, str | Mapping | Prompt | np.ndarray) else list(given)
    is_one_conversation = (
        isinstance(given, list) and given and all(isinstance(m, Mapping) and "role" in m for m in given)
    )
    is_one = isinstance(given, str | Mapping | Prompt) or is_one_conversation or _is_token_ids(given)
    return [given] if is_one else list(given)


def checked_token_ids(given: Any, vocab_size: int, where: str) -> NDArray[np.int32]:
    token_ids = np.asarray(given) if _is_token_ids(given) else None
    if token_ids is None or token_ids.dtype.kind not in "iu" or token_ids.min() < 0 or token_ids.max() >= vocab_size:
        raise UserError(f"The token ids of {where} must be whole numbers from 0 to {vocab_size - 1}: {given!r:.80}.")
    return token_ids.astype(np.int32)


def _is_token_ids(given: Any) -> bool:
    if isinstance(given, Sequence):
        return not isinstance(given, str) and len(given) > 0 and all(isinstance(id, int | np.number) for id in given)
    return getattr(given, "ndim", None) == 1 and len(given) > 0 and np.asarray(given).dtype.kind in "iuf"
