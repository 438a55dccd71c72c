"""The order of the training rows: passes, shuffling, mixing, and the position that a checkpoint keeps."""

import dataclasses
import functools
import itertools
import logging
import random
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from rayrl.config.data import DataConfig
from rayrl.errors import UserError
from rayrl.records import Prompt
from rayrl.seeds import derive_fraction, derive_seed

from .json_codec import Unsaved
from .rendering import Record, Renderer, Unusable
from .shapes import Example
from .sources import Source

logger = logging.getLogger("rayrl")

_MAX_COUNTED_ROWS = 10_000  # tokenising more than this would hold up the start
_MAX_FRUITLESS_ROWS = 10_000  # an endless stream that gives nothing in this many rows never will


class Cursor:
    """One source's rows, less those held out, and a position in them.

    The order of a pass depends only on the seed and the rows. So the position is two numbers, and a resume rebuilds
    a stream's shuffle buffer by reading the pass again up to there.
    """

    def __init__(self, source: Source, config: DataConfig, seed: int) -> None:
        self.source, self._config, self._seed = source, config, seed
        self._table = None if source.is_stream else list(source.examples())
        self.num_source_rows = None if self._table is None else len(self._table)
        self._table_checksum = functools.reduce(_checksum, self._table or [], 0)
        self._cutoff = config.holdout
        if self._table and config.holdout:
            draws = sorted(map(_holdout_draw, self._table))
            self._cutoff = draws[min(max(1, round(config.holdout * len(draws))), len(draws) - 1)]
        self.size = None if self._table is None else sum(1 for _ in self.examples())
        self.start(epoch=0)

    def examples(self, held_out: bool = False) -> Iterator[Example]:
        num_fruitless = 0
        for example in self.all_examples():
            if held_out == (self._cutoff > 0 and _holdout_draw(example) < self._cutoff):
                num_fruitless = 0
                yield example
            elif self.source.may_be_endless and (num_fruitless := num_fruitless + 1) > _MAX_FRUITLESS_ROWS * 10:
                raise UserError(f"{self.source.label} has too few different prompts to split by data.holdout.")

    def all_examples(self) -> Iterable[Example]:
        return self.source.examples() if self._table is None else self._table

    def start(self, epoch: int) -> None:
        self.epoch, self.num_drawn, self._drawn_checksum = epoch, 0, 0
        self._order = self._shuffled(random.Random(derive_seed(self._seed, epoch)))

    def draw(self) -> Example | None:
        """None at the end of the pass."""
        example = next(self._order, None)
        if example:
            self.num_drawn += 1
            self._drawn_checksum = _checksum(self._drawn_checksum, example)
        return example

    def _shuffled(self, rng: random.Random) -> Iterator[Example]:
        capacity = (self.size or self._config.shuffle_buffer) if self._config.shuffle else 1
        buffer: list[Example] = []
        for example in self.examples():
            buffer.append(example)
            if len(buffer) == capacity:
                yield _pop_any(buffer, rng)
        while buffer:
            yield _pop_any(buffer, rng)

    def state_dict(self) -> dict[str, Any]:
        fingerprint = [self.source.num_bytes, self._table_checksum, self._drawn_checksum]
        return {"epoch": self.epoch, "num_drawn": self.num_drawn, "fingerprint": fingerprint}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.start(state["epoch"])
        while self.num_drawn < state["num_drawn"] and self.draw():
            pass
        if self.state_dict() == state:
            return
        if not self.source.is_user_code:
            raise UserError(
                f"{self.source.label} does not give the rows that it gave before the checkpoint. "
                "Restore the data and its options, or use a new output_dir."
            )
        logger.warning("%s gives other rows than before the checkpoint; seed it to resume exactly.", self.source.label)


class Feed:
    """Iterates over every pass: a `Prompt` per row or, for SFT and DPO, a `ScoredGroup`."""

    def __init__(
        self, cursors: list[Cursor], renderer: Renderer, config: DataConfig, seed: int, num_epochs: int | None
    ) -> None:
        self._cursors, self._renderer, self._config = cursors, renderer, config
        self._seed, self._num_epochs = seed, num_epochs
        self._has_stream = any(cursor.size is None for cursor in cursors)
        self._num_draws = 0
        self._skipped: Counter[str] = Counter()
        for cursor in cursors:
            self._require_usable_row(cursor)

    @property
    def num_skipped(self) -> int:
        """Rows skipped so far. Each counts once, however many passes meet it."""
        return self._skipped.total()

    @functools.cached_property
    def num_rows(self) -> int | None:
        """Rows per pass; None for a stream. A large source is not tokenised ahead, so its unusable rows count too.
        With weights it is the expected number of draws until every source has been read once."""
        if self._has_stream:
            return None
        sizes, weights = [cursor.size or 0 for cursor in self._cursors], self._config.weights
        usable = [
            size if size > _MAX_COUNTED_ROWS else sum(self._problem(example) is None for example in cursor.examples())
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
            if record:
                return record
        raise StopIteration

    def state_dict(self) -> dict[str, Any]:
        sources = [cursor.state_dict() for cursor in self._cursors]
        return {"sources": sources, "num_draws": self._num_draws, "skipped": dict(self._skipped)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if len(state["sources"]) != len(self._cursors):
            raise UserError(f"The checkpoint was made with {len(state['sources'])} data sources; give the same ones.")
        for cursor, position in zip(self._cursors, state["sources"], strict=True):
            cursor.load_state_dict(position)
        self._num_draws, self._skipped = state["num_draws"], Counter(state["skipped"])

    def restore(self, saved: Any) -> Any:
        """State from a checkpoint, whose prompts get back the objects that JSON could not hold from their rows."""
        if isinstance(saved, dict):
            return {key: self.restore(value) for key, value in saved.items()}
        if isinstance(saved, list | tuple):
            return type(saved)(map(self.restore, saved))
        if isinstance(saved, Prompt) and any(isinstance(value, Unsaved) for value in saved.columns.values()):
            for cursor in self._cursors:
                number, remainder = divmod(saved.id - self._id(cursor, 0), self._id(cursor, 1) - self._id(cursor, 0))
                if number >= 0 and not remainder:
                    for example in itertools.islice(cursor.all_examples(), number, number + 1):
                        return dataclasses.replace(saved, answer=example.answer, columns=example.columns)
        return saved

    def _choose(self) -> Cursor:
        self._num_draws += 1
        if len(self._cursors) == 1:
            return self._cursors[0]
        rng = random.Random(derive_seed(self._seed, "mix", self._num_draws))
        if self._config.weights:
            return rng.choices(self._cursors, self._config.weights)[0]
        epoch = min(cursor.epoch for cursor in self._cursors)
        unfinished = [cursor for cursor in self._cursors if cursor.epoch == epoch]
        if self._has_stream:
            return rng.choice(unfinished)
        # Drawing in proportion to the rows left is the same as shuffling all sources together.
        rows_left = [(cursor.size or 0) - cursor.num_drawn for cursor in unfinished]
        return rng.choices(unfinished, rows_left)[0] if self._config.shuffle else unfinished[0]

    def _id(self, cursor: Cursor, number: int) -> int:
        """Sources are numbered one after another or, when a length is unknown, in turns."""
        index = self._cursors.index(cursor)
        if self._has_stream:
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

    def _problem(self, example: Example) -> str | None:
        try:
            self._renderer.render(example, 0, 0, "")
        except Unusable as reason:
            return str(reason)
        return None

    def _require_usable_row(self, cursor: Cursor) -> None:
        skipped: Counter[str] = Counter()
        for example in cursor.examples():
            if (reason := self._problem(example)) is None:
                return
            skipped[reason] += 1
            if gives_nothing(cursor.source, skipped):
                break
        raise no_usable_row(cursor.source, skipped)


def gives_nothing(source: Source, skipped: Counter[str]) -> bool:
    return source.may_be_endless and skipped.total() >= _MAX_FRUITLESS_ROWS


def no_usable_row(source: Source, skipped: Counter[str]) -> UserError:
    cause = f"skipped {describe_skips(skipped)}" if skipped else "it is too small to split by data.holdout"
    return UserError(f"{source.label} has no usable row: {cause}.")


def describe_skips(skipped: Counter[str]) -> str:
    return "; ".join(f"{count:,} row{'s' * (count > 1)} because {reason}" for reason, count in skipped.most_common())


def _pop_any(buffer: list[Example], rng: random.Random) -> Example:
    index = rng.randrange(len(buffer))
    buffer[index], buffer[-1] = buffer[-1], buffer[index]
    return buffer.pop()


def _holdout_draw(example: Example) -> float:
    """In [0, 1). It depends on the prompt alone: a repeated prompt falls on one side, for every seed and algorithm."""
    return derive_fraction("holdout", str(example.prompt or example.responses))


def _checksum(previous: int, example: Example) -> int:
    # Other objects may print their address, which differs from run to run.
    answer = example.answer if isinstance(example.answer, str | int | float) else None
    return zlib.crc32(repr((example.prompt, answer, example.responses)).encode(), previous)
