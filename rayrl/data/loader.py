"""Orders the training rows: epochs, shuffling, mixing, and the position that a checkpoint keeps."""

import dataclasses
import random
from collections import Counter
from collections.abc import Callable
from typing import Any

from rayrl import notices
from rayrl.config.data import DataConfig
from rayrl.errors import Excluded, Unusable, UserError
from rayrl.records import Prompt
from rayrl.seeds import derive_seed

from .json_codec import Unsaved
from .rendering import Record
from .screening import MIN_ROWS_JUDGED, Screen, describe_skips, is_over_cap, no_usable_row, num_tokens, over_cap
from .shapes import Example
from .source_state import MAX_FRUITLESS_ROWS, SourceState
from .survey import Survey

MAX_REASONS_ANNOUNCED = 10


class DataLoader:
    """Iterates over every epoch: a `Prompt` per row or, for SFT and DPO, a `ScoredGroup`.

    It stops with an error at a row of more than `max_row_tokens`, and when too many rows of a source are unusable.
    """

    def __init__(
        self,
        source_states: list[SourceState],
        surveys: list[Survey],
        screen: Screen,
        config: DataConfig,
        seed: int,
        num_epochs: int | None,
        max_row_tokens: int,
    ) -> None:
        self._states, self._surveys, self._screen, self._config = source_states, surveys, screen, config
        self._seed, self._num_epochs, self._max_row_tokens = seed, num_epochs, max_row_tokens
        self.has_stream = any(state.size is None for state in source_states)
        self._num_draws = 0
        self._skipped: Counter[str] = Counter()  # by reason, in the first epoch
        self._num_unusable = [0] * len(source_states)  # by source, in its present epoch
        self._fruitless: Counter[str] = Counter()  # by reason, the rows skipped since the last one that was used

    @property
    def num_skipped(self) -> int:
        """Counts the rows skipped so far. Each counts once, however many epochs meet it."""
        return self._skipped.total()

    @property
    def num_rows(self) -> int | None:
        """Returns the rows per epoch; None for a stream. Of a source that was only sampled, the skipped rows count too.
        With weights it is the expected number of draws until each source has been read."""
        if self.has_stream:
            return None
        sizes, weights = [state.size or 0 for state in self._states], self._config.weights
        usable = [
            len(found.prompt_lengths) if found.is_complete else size
            for found, size in zip(self._surveys, sizes, strict=True)
        ]
        if not weights:
            return sum(usable)
        num_draws = max(size / weight for size, weight in zip(sizes, weights, strict=True))
        return round(sum(num_draws * w * count / size for w, count, size in zip(weights, usable, sizes, strict=True)))

    def __iter__(self) -> "DataLoader":
        return self

    def __next__(self) -> Any:
        while self._num_epochs is None or min(state.epoch for state in self._states) < self._num_epochs:
            state = self._choose()
            epoch, example = state.epoch, state.draw()
            record = example and self._render(state, example)
            if example is None or state.num_drawn == state.size:
                self._check_cap(state, state.num_drawn, f"Skipped {describe_skips(self._skipped)}.")
                self._num_unusable[self._states.index(state)] = 0
                state.start(epoch + 1)
                if epoch == 0 and self._skipped and all(state.epoch for state in self._states):
                    notices.ROWS_SKIPPED(summary=describe_skips(self._skipped))
            if record:
                return record
        raise StopIteration

    def state_dict(self) -> dict[str, Any]:
        sources = [state.state_dict() for state in self._states]
        counts = {"num_draws": self._num_draws, "skipped": dict(self._skipped), "unusable": list(self._num_unusable)}
        return {"sources": sources, **counts}

    def load_state_dict(self, state_dict: dict[str, Any], saved: Any = None) -> None:
        """Goes back to a saved position.
        `saved` is what `restore` will be given, so that one reading of the rows serves both."""
        if len(state_dict["sources"]) != len(self._states):
            count = len(state_dict["sources"])
            raise UserError(f"The checkpoint was made with {count} data sources; give the same ones.")
        _map_prompts(self._want, saved)
        for state, position in zip(self._states, state_dict["sources"], strict=True):
            state.load_state_dict(position)
        self._num_draws, self._skipped = state_dict["num_draws"], Counter(state_dict["skipped"])
        self._num_unusable = list(state_dict.get("unusable", self._num_unusable))

    def restore(self, saved: Any) -> Any:
        """Returns state from a checkpoint, with the objects that JSON could not hold read again from its prompts'
        rows."""
        _map_prompts(self._want, saved)
        for state in self._states:
            state.fetch_wanted()
        return _map_prompts(self._restored, saved)

    def _want(self, prompt: Prompt) -> None:
        if place := self._place_of_unsaved(prompt):
            place[0].wanted.setdefault(place[1], None)

    def _restored(self, prompt: Prompt) -> Prompt:
        place = self._place_of_unsaved(prompt)
        example = place and place[0].wanted[place[1]]
        return dataclasses.replace(prompt, answer=example.answer, columns=example.columns) if example else prompt

    def _place_of_unsaved(self, prompt: Prompt) -> tuple[SourceState, int] | None:
        if any(isinstance(value, Unsaved) for value in prompt.columns.values()):
            for state in reversed(self._states):
                number, remainder = divmod(prompt.id - self._id(state, 0), self._id(state, 1) - self._id(state, 0))
                if number >= 0 and not remainder:
                    return state, number
        return None

    def _choose(self) -> SourceState:
        self._num_draws += 1
        if len(self._states) == 1:
            return self._states[0]
        rng = random.Random(derive_seed(self._seed, "mix", self._num_draws))
        if self._config.weights:
            return rng.choices(self._states, self._config.weights)[0]
        epoch = min(state.epoch for state in self._states)
        unfinished = [state for state in self._states if state.epoch == epoch]
        if self.has_stream:
            return rng.choice(unfinished)
        # Drawing in proportion to the rows left is the same as shuffling all sources together.
        rows_left = [(state.size or 0) - state.num_drawn for state in unfinished]
        return rng.choices(unfinished, rows_left)[0] if self._config.shuffle else unfinished[0]

    def _id(self, state: SourceState, number: int) -> int:
        """Returns a row's id within the run.
        Sources are numbered one after another or, when a length is unknown, in turns."""
        index = self._states.index(state)
        if self.has_stream:
            return number * len(self._states) + index
        return number + sum(earlier.num_source_rows or 0 for earlier in self._states[:index])

    def _render(self, state: SourceState, example: Example) -> Record | None:
        try:
            record = self._screen.render(example, self._id(state, example.number), state.epoch, state.source.name)
        except Unusable as reason:
            self._skip(state, example, reason)
            return None
        if (length := num_tokens(record)) > self._max_row_tokens:
            option = "data.max_prompt_tokens" if isinstance(record, Prompt) else "data.max_tokens"
            raise UserError(
                f"{example.where} has {length:,} tokens, and from the rows read at the start the run made room for "
                f"{self._max_row_tokens:,}. Set {option} to the longest that may come, and run the command again."
            )
        self._fruitless.clear()
        return record

    def _skip(self, state: SourceState, example: Example, reason: Unusable) -> None:
        if state.epoch == 0:
            if str(reason) not in self._skipped and len(self._skipped) < MAX_REASONS_ANNOUNCED:
                notices.ROW_SKIPPED(where=example.where, reason=reason)
            self._skipped[str(reason)] += 1
        self._fruitless[str(reason)] += 1
        if state.source.is_user_code and self._fruitless.total() >= MAX_FRUITLESS_ROWS:
            raise no_usable_row(f"The rest of {state.source.label}", self._fruitless)
        if not isinstance(reason, Excluded):
            self._num_unusable[self._states.index(state)] += 1
            out_of = state.size or max(state.num_drawn, MIN_ROWS_JUDGED)
            self._check_cap(state, out_of, f"The last is {example.where}, because {reason}.")

    def _check_cap(self, state: SourceState, out_of: int, details: str) -> None:
        count, share = self._num_unusable[self._states.index(state)], self._config.max_skipped_share
        if is_over_cap(count, out_of, share):
            raise over_cap(state.source.label, count, state.num_drawn, share, details)


def _map_prompts(function: Callable[[Prompt], Any], saved: Any) -> Any:
    if isinstance(saved, dict):
        return {key: _map_prompts(function, value) for key, value in saved.items()}
    if isinstance(saved, list | tuple):
        return type(saved)(_map_prompts(function, item) for item in saved)
    return function(saved) if isinstance(saved, Prompt) else saved
