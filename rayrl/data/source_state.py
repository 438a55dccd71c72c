"""One source's rows, less those held out, and a position in them that a checkpoint can keep."""

import functools
import itertools
import json
import random
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rayrl import notices
from rayrl.config.data import DataConfig
from rayrl.errors import UserError
from rayrl.records import Prompt
from rayrl.seeds import derive_fraction, derive_seed

from .shapes import Example
from .sources import Source

MAX_FRUITLESS_ROWS = 10_000  # an endless stream that gives nothing in this many rows never will


class SourceState:
    """Draws one source's rows in a shuffled order. The order of an epoch depends only on the seed and the rows. So the
    position is two numbers, and a resume rebuilds a stream's shuffle buffer by reading the epoch again up to there."""

    def __init__(self, source: Source, config: DataConfig, seed: int) -> None:
        self.source, self._config, self._seed = source, config, seed
        self._table = source.table = None if source.is_stream else list(source.examples())
        self.num_source_rows = None if self._table is None else len(self._table)
        self._cutoff, self._holdout_draw = config.holdout, _draw_by_question
        if self._table and config.holdout:
            # Where too many rows share a question, they differ in their context, or in what an environment reads.
            for self._holdout_draw in (_draw_by_question, _draw_by_prompt, _draw_by_row):
                draws = sorted(map(self._holdout_draw, self._table))
                self._cutoff = draws[min(max(1, round(config.holdout * len(draws))), len(draws) - 1)]
                if draws[0] < self._cutoff:
                    break
        numbers = [] if self._table is None else [example.number for example in self.examples()]
        self.size = None if self._table is None else len(numbers)
        self._split = zlib.crc32(str(numbers).encode())
        self.wanted: dict[int, Example | None] = {}  # by number: rows to keep when they are next read
        # The number and checksum of the first rows, which must not change: a table's all, a stream's once drawn.
        self._fixed = [len(self._table or ()), functools.reduce(_checksum, self._table or [], 0)]
        self.start(epoch=0)

    def examples(self, held_out: bool = False) -> Iterator[Example]:
        return self._one_side(self.source.examples(), held_out)

    def start(self, epoch: int) -> None:
        self.epoch, self.num_drawn, self._drawn_checksum = epoch, 0, 0
        self._rng = random.Random(derive_seed(self._seed, epoch))
        self._buffer: list[Example] = []
        self._read = [0, 0]  # the number and checksum of a stream's rows that this epoch has read
        # After so many rows the stream ended, for so many draws. It may since have grown.
        self._ends: dict[int, int] = {}
        self._rows = self._one_side(self._counted(), held_out=False)

    def draw(self) -> Example | None:
        """Returns the next example; None at the end of the epoch."""
        buffer = self._buffer
        capacity = (self.size or self._config.shuffle_buffer) if self._config.shuffle else 1
        while len(buffer) < capacity and self.num_drawn >= self._ends.get(self.num_drawn + len(buffer), 0):
            if (example := next(self._rows, None)) is None:
                self._ends[self.num_drawn + len(buffer)] = self.num_drawn + 1
                break
            buffer.append(example)
        if not buffer:
            self._fixed = self._read if self._table is None else self._fixed
            return None
        index = self._rng.randrange(len(buffer))
        buffer[index], buffer[-1] = buffer[-1], buffer[index]
        self.num_drawn += 1
        if self._table is None:
            self._drawn_checksum = _checksum(self._drawn_checksum, buffer[-1])
        return buffer.pop()

    def fetch_wanted(self) -> None:
        """Reads the source once more if some of the wanted rows have not come by."""
        if missing := [number for number, example in self.wanted.items() if example is None]:
            for _ in itertools.islice(self._counted(count=False), max(missing) + 1):
                pass

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "num_drawn": self.num_drawn,
            "num_bytes": self.source.num_bytes,
            "fixed": list(self._fixed),
            "split": self._split,
            "drawn": self._drawn_checksum,
            "ends": [list(pair) for pair in self._ends.items()],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        source = self.source
        self.start(state["epoch"])
        self._ends = dict(state.get("ends", ()))
        drawn = itertools.islice(iter(self.draw, None), state["num_drawn"])
        if "fingerprint" in state:
            is_same = self._fits_format_1(state["fingerprint"], drawn)
        else:
            is_same = self._fits(state, drawn)
        if is_same and self.num_drawn == state["num_drawn"]:
            return
        if source.is_user_code and not self._config.repeatable:
            return
        remedy = (
            "Seed it, or set data.repeatable to false if it is meant to make up new rows"
            if source.is_user_code
            else "Restore the data and its options, or use a new output_dir"
        )
        raise UserError(f"{source.label} does not give the rows that it gave before the checkpoint. {remedy}.")

    def _fits(self, state: dict[str, Any], drawn: Iterator[Example]) -> bool:
        source, fixed = self.source, self._fixed
        for _ in drawn:
            pass
        if source.is_stream:
            self._fixed = fixed = state["fixed"]
            if fixed[0] and not source.is_user_code:  # an earlier epoch drew them all
                fixed = [fixed[0], functools.reduce(_checksum, itertools.islice(source.examples(), fixed[0]), 0)]
        is_same = fixed == state["fixed"] and self._drawn_checksum == state["drawn"]
        is_same &= self._split == state.get("split", self._split)
        if is_same and source.is_stream and source.num_bytes != state["num_bytes"]:
            notices.STREAM_CHANGED_AHEAD(source=source.label)
        return is_same

    def _fits_format_1(self, fingerprint: list[int], drawn: Iterator[Example]) -> bool:
        """Tells whether the rows match a checkpoint of format 1.
        That has the size, and checksums of how rows were understood, which later versions may do better."""
        found = [functools.reduce(_format_1_checksum, rows, 0) for rows in (self._table or [], drawn)]
        if found != fingerprint[1:] and not self.source.is_user_code and self.source.num_bytes == fingerprint[0] > 0:
            notices.FORMAT_1_READS_DIFFERENTLY(source=self.source.label)
            return True
        return found == fingerprint[1:]

    def _counted(self, count: bool = True) -> Iterator[Example]:
        for example in self.source.examples():
            if example.number in self.wanted:
                self.wanted[example.number] = example
            if count and self._table is None:
                self._read = [self._read[0] + 1, _checksum(self._read[1], example)]
            yield example

    def _one_side(self, examples: Iterable[Example], held_out: bool) -> Iterator[Example]:
        num_fruitless = 0
        for example in examples:
            if held_out == (self._cutoff > 0 and self._holdout_draw(example) < self._cutoff):
                num_fruitless = 0
                yield example
            elif self.source.may_be_endless and (num_fruitless := num_fruitless + 1) > MAX_FRUITLESS_ROWS * 10:
                raise UserError(f"{self.source.label} has too few different prompts to split by data.holdout.")


def row_text(example: Example | Prompt) -> str:
    """Returns all of a row's columns, as text that is the same in every process."""
    return json.dumps(example.columns, default=_stable, skipkeys=True)


def _draw_by_question(example: Example) -> float:
    """Hashes a row's question to a number in [0, 1). A repeated question falls on one side, for every seed and
    algorithm."""
    return _draw_by_prompt(example) if example.holdout_draw is None else example.holdout_draw


def _draw_by_prompt(example: Example) -> float:
    if example.is_raw and not (example.prompt or example.responses):  # a task for an environment
        return _draw_by_row(example)
    return derive_fraction("holdout", str(example.prompt or example.responses))


def _draw_by_row(example: Example) -> float:
    return derive_fraction("holdout", row_text(example))


def _checksum(previous: int, example: Example) -> int:
    return zlib.crc32(row_text(example).encode(), previous)


def _stable(value: Any) -> Any:
    """Converts a value for `json.dumps`.
    Unknown objects count by their type alone: they may print their address, which differs from run to run."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(json.dumps(item, default=_stable) for item in value)
    if isinstance(value, bytes):
        return zlib.crc32(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return str(value) if type(value).__module__ in ("datetime", "decimal", "fractions") else type(value).__name__


def _format_1_checksum(previous: int, example: Example) -> int:
    answer = example.answer if isinstance(example.answer, str | int | float) else None
    return zlib.crc32(repr((example.prompt, answer, example.responses)).encode(), previous)
