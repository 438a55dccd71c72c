"""The order of the training rows: passes, shuffling, mixing, and the position that a checkpoint keeps."""

import dataclasses
import functools
import random
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from rayrl.config.data import DataConfig
from rayrl.errors import Unusable, UserError
from rayrl.notices import logger
from rayrl.records import Prompt
from rayrl.seeds import derive_seed

from .cursor import MAX_FRUITLESS_ROWS, Cursor
from .json_codec import Unsaved
from .rendering import Record, Renderer
from .shapes import Example
from .sources import Source

_MAX_COUNTED_ROWS = 10_000  # tokenising more than this would hold up the start


class Feed:
    """Iterates over every pass: a `Prompt` per row or, for SFT and DPO, a `ScoredGroup`."""

    def __init__(
        self, cursors: list[Cursor], renderer: Renderer, config: DataConfig, seed: int, num_epochs: int | None
    ) -> None:
        self._cursors, self._renderer, self._config = cursors, renderer, config
        self._seed, self._num_epochs = seed, num_epochs
        self.has_stream = any(cursor.size is None for cursor in cursors)
        self._num_draws = 0
        self._skipped: Counter[str] = Counter()
        self.on_draw: Callable[[Example], None] = lambda example: None
        for cursor in cursors:
            usable_rows(cursor.source, cursor.examples(), renderer, limit=1)

    @property
    def num_skipped(self) -> int:
        """Rows skipped so far. Each counts once, however many passes meet it."""
        return self._skipped.total()

    @functools.cached_property
    def num_rows(self) -> int | None:
        """Rows per pass; None for a stream. A large source is not tokenised ahead, so its unusable rows count too,
        as do those with pictures. With weights it is the expected number of draws until each source has been read."""
        if self.has_stream:
            return None
        sizes, weights = [cursor.size or 0 for cursor in self._cursors], self._config.weights
        usable = [
            size if size > _MAX_COUNTED_ROWS else sum(map(self._may_be_usable, cursor.examples()))
            for cursor, size in zip(self._cursors, sizes, strict=True)
        ]
        if not weights:
            return sum(usable)
        num_draws = max(size / weight for size, weight in zip(sizes, weights, strict=True))
        return round(sum(num_draws * w * count / size for w, count, size in zip(weights, usable, sizes, strict=True)))

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> Any:
        while self._num_epochs is None or min(cursor.epoch for cursor in self._cursors) < self._num_epochs:
            cursor = self._choose()
            epoch, example = cursor.epoch, cursor.draw()
            record = example and self._render(cursor, example)
            if example is None or cursor.num_drawn == cursor.size:
                cursor.start(epoch + 1)
                if epoch == 0 and self._skipped and all(cursor.epoch for cursor in self._cursors):
                    logger.warning("The first pass skipped %s.", describe_skips(self._skipped))
            if example and record:
                self.on_draw(example)
                return record
        raise StopIteration

    def state_dict(self) -> dict[str, Any]:
        sources = [cursor.state_dict() for cursor in self._cursors]
        return {"sources": sources, "num_draws": self._num_draws, "skipped": dict(self._skipped)}

    def load_state_dict(self, state: dict[str, Any], saved: Any = None) -> None:
        """`saved` is what `restore` will be given, so that one reading of the rows serves both."""
        if len(state["sources"]) != len(self._cursors):
            raise UserError(f"The checkpoint was made with {len(state['sources'])} data sources; give the same ones.")
        _map_prompts(self._want, saved)
        for cursor, position in zip(self._cursors, state["sources"], strict=True):
            cursor.load_state_dict(position)
        self._num_draws, self._skipped = state["num_draws"], Counter(state["skipped"])

    def restore(self, saved: Any) -> Any:
        """State from a checkpoint, whose prompts get back the objects that JSON could not hold from their rows."""
        _map_prompts(self._want, saved)
        for cursor in self._cursors:
            cursor.fetch_wanted()
        return _map_prompts(self._restored, saved)

    def _want(self, prompt: Prompt) -> None:
        if place := self._place_of_unsaved(prompt):
            place[0].wanted.setdefault(place[1], None)

    def _restored(self, prompt: Prompt) -> Prompt:
        place = self._place_of_unsaved(prompt)
        example = place and place[0].wanted[place[1]]
        return dataclasses.replace(prompt, answer=example.answer, columns=example.columns) if example else prompt

    def _place_of_unsaved(self, prompt: Prompt) -> tuple[Cursor, int] | None:
        if any(isinstance(value, Unsaved) for value in prompt.columns.values()):
            for cursor in reversed(self._cursors):
                number, remainder = divmod(prompt.id - self._id(cursor, 0), self._id(cursor, 1) - self._id(cursor, 0))
                if number >= 0 and not remainder:
                    return cursor, number
        return None

    def _choose(self) -> Cursor:
        self._num_draws += 1
        if len(self._cursors) == 1:
            return self._cursors[0]
        rng = random.Random(derive_seed(self._seed, "mix", self._num_draws))
        if self._config.weights:
            return rng.choices(self._cursors, self._config.weights)[0]
        epoch = min(cursor.epoch for cursor in self._cursors)
        unfinished = [cursor for cursor in self._cursors if cursor.epoch == epoch]
        if self.has_stream:
            return rng.choice(unfinished)
        # Drawing in proportion to the rows left is the same as shuffling all sources together.
        rows_left = [(cursor.size or 0) - cursor.num_drawn for cursor in unfinished]
        return rng.choices(unfinished, rows_left)[0] if self._config.shuffle else unfinished[0]

    def _id(self, cursor: Cursor, number: int) -> int:
        """Sources are numbered one after another or, when a length is unknown, in turns."""
        index = self._cursors.index(cursor)
        if self.has_stream:
            return number * len(self._cursors) + index
        return number + sum(earlier.num_source_rows or 0 for earlier in self._cursors[:index])

    def _render(self, cursor: Cursor, example: Example) -> Record | None:
        try:
            return self._renderer.render(example, self._id(cursor, example.number), cursor.epoch, cursor.source.name)
        except Unusable as reason:
            if cursor.epoch == 0:
                if str(reason) not in self._skipped:
                    logger.warning("%s is skipped because %s. Other such rows are counted.", example.where, reason)
                self._skipped[str(reason)] += 1
            return None

    def _may_be_usable(self, example: Example) -> bool:
        try:
            return bool(example.pictures or self._renderer.render(example, 0, 0, ""))
        except Unusable:
            return False


def usable_rows(
    source: Source, examples: Iterable[Example], renderer: Renderer, limit: int | None
) -> tuple[list[tuple[Example, Record]], Counter[str]]:
    """The first ones, of which there must be one; and why others were skipped."""
    rows, skipped = [], Counter[str]()
    for example in examples:
        try:
            rows.append((example, renderer.render(example, example.number, 0, source.name)))
        except Unusable as reason:
            skipped[str(reason)] += 1
        if len(rows) == limit or (source.may_be_endless and skipped.total() >= MAX_FRUITLESS_ROWS):
            break
    if not rows:
        raise no_usable_row(source, skipped)
    return rows, skipped


def no_usable_row(source: Source, skipped: Counter[str]) -> UserError:
    cause = f"skipped {describe_skips(skipped)}" if skipped else "it is too small to split by data.holdout"
    return UserError(f"{source.label} has no usable row: {cause}.")


def describe_skips(skipped: Counter[str]) -> str:
    return "; ".join(f"{count:,} row{'s' * (count > 1)} because {reason}" for reason, count in skipped.most_common())


def _map_prompts(function: Callable[[Prompt], Any], saved: Any) -> Any:
    if isinstance(saved, dict):
        return {key: _map_prompts(function, value) for key, value in saved.items()}
    if isinstance(saved, list | tuple):
        return type(saved)(_map_prompts(function, item) for item in saved)
    return function(saved) if isinstance(saved, Prompt) else saved
