"""Tokenises a source before the run starts, to find how long its rows are and how many can be used."""

import heapq
import math
import random
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rayrl.errors import Excluded, Unusable, UserError
from rayrl.records import Prompt

from .rendering import Record
from .screening import MIN_ROWS_JUDGED, Screen, is_over_cap, no_usable_row, num_tokens, over_cap
from .shapes import Example
from .source_state import MAX_FRUITLESS_ROWS, SourceState
from .sources import Source

# Tokenising more than this would hold up the start.
MAX_ROWS = 10_000
MAX_ROWS_WITH_IMAGES = 500
NUM_LONGEST = 100
NUM_EXAMPLES = 8


class Skip(NamedTuple):
    where: str
    reason: str
    is_unusable: bool  # and not left out on purpose


@dataclass
class Survey:
    source: Source
    is_complete: bool = True  # whether every row was read
    examples: list[Record] = field(default_factory=list)  # the first usable rows
    by_source: dict[str, list[Prompt]] = field(default_factory=dict)  # the first few of each `data_source`
    prompt_lengths: list[int] = field(default_factory=list)  # one for each usable row
    response_lengths: list[int] = field(default_factory=list)
    longest: int = 0  # the tokens of a prompt with its response
    skipped: list[Skip] = field(default_factory=list)
    other_columns: dict[str, None] = field(default_factory=dict)  # those that the model does not read, in order

    @property
    def num_rows(self) -> int:
        return len(self.prompt_lengths) + len(self.skipped)

    def read(self, example: Example, screen: Screen) -> Record | None:
        """Counts a row, and returns it if it can be used."""
        try:
            record = screen.render(example, example.number, 0, self.source.name)
        except Unusable as reason:
            self.skipped.append(Skip(example.where, str(reason), not isinstance(reason, Excluded)))
            return None
        self.other_columns |= dict.fromkeys(example.other_columns)
        self.examples += [record] * (len(self.examples) < NUM_EXAMPLES)
        prompt = record if isinstance(record, Prompt) else record.prompt
        if len(rows := self.by_source.setdefault(prompt.source, [])) < NUM_EXAMPLES:
            rows.append(prompt)
        self.prompt_lengths.append(len(prompt.token_ids))
        self.response_lengths += [] if isinstance(record, Prompt) else [len(c.token_ids) for c in record.completions]
        self.longest = max(self.longest, num_tokens(record))
        return record

    def require_a_row(self) -> None:
        if not self.examples:
            first = self.skipped[0].where if self.skipped else ""
            raise no_usable_row(self.source.label, Counter(skip.reason for skip in self.skipped), first)


def survey_training(state: SourceState, screen: Screen, num_stream_rows: int, max_skipped_share: float) -> Survey:
    """Surveys a training source, and refuses it if too many of the rows read are unusable."""
    if state.size is None:
        found = _survey_stream(state, screen, num_stream_rows)
    else:
        found = _survey_table(state.source, list(state.examples()), screen)
    found.require_a_row()
    unusable = [skip for skip in found.skipped if skip.is_unusable]
    out_of = found.num_rows if found.is_complete else max(found.num_rows, min(state.size or math.inf, MIN_ROWS_JUDGED))
    if is_over_cap(len(unusable), out_of, max_skipped_share):
        reason, count = Counter(skip.reason for skip in unusable).most_common(1)[0]
        where = next(skip.where for skip in unusable if skip.reason == reason)
        details = f"For {count:,} of them, such as {where}, the cause is that {reason}."
        raise over_cap(state.source.label, len(unusable), found.num_rows, max_skipped_share, details)
    return found


def read_eval_set(
    source: Source, examples: Iterable[Example], screen: Screen, limit: int | None, is_held_out: bool
) -> tuple[Survey, list[tuple[Example, Record]]]:
    """Reads the first `limit` rows of an evaluation set.
    None may be unusable, unless the set is held out of the training data."""
    found, rows = Survey(source), []
    for example in examples:
        if record := found.read(example, screen):
            rows.append((example, record))
        elif (skip := found.skipped[-1]).is_unusable and not is_held_out:
            raise UserError(
                f"{skip.where} cannot be evaluated, because {skip.reason}. A score over fewer rows would not be that "
                "set's score: mend the row, or take it out of the set."
            )
        if len(rows) == limit or _is_fruitless(found):
            break
    found.require_a_row()
    return found, rows


def percentiles(lengths: list[int]) -> dict[str, int]:
    points = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100} if lengths else {}
    return {name: int(np.percentile(lengths, point, method="inverted_cdf")) for name, point in points.items()}


def _survey_stream(state: SourceState, screen: Screen, num_rows: int) -> Survey:
    found = Survey(state.source)
    for example in state.examples():
        found.read(example, screen)
        if (found.num_rows >= num_rows and found.examples) or _is_fruitless(found):
            found.is_complete = False
            break
    return found


def _survey_table(source: Source, examples: list[Example], screen: Screen) -> Survey:
    """Surveys all rows or, of a large table, a sample. The length also covers the rows with the most characters."""
    most = MAX_ROWS_WITH_IMAGES if any(example.images for example in examples) else MAX_ROWS
    found = Survey(source, is_complete=len(examples) <= most)
    for index in sorted(random.Random(0).sample(range(len(examples)), min(most, len(examples)))):
        found.read(examples[index], screen)
    if not found.is_complete:
        longest = Survey(source)
        for example in heapq.nlargest(NUM_LONGEST, examples, key=lambda example: example.num_chars):
            longest.read(example, screen)
        found.longest = max(found.longest, longest.longest)
    return found


def _is_fruitless(found: Survey) -> bool:
    return found.source.may_be_endless and len(found.skipped) >= MAX_FRUITLESS_ROWS
