"""Decides whether a row is used, and how many rows may go unused."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from rayrl.errors import Excluded, Unusable, UserError
from rayrl.records import Prompt

from .overlap import EvalPrompts
from .rendering import Record, Renderer
from .shapes import Example

REASONS_SHOWN = 3
MIN_ROWS_JUDGED = 1000  # before a stream ends, its share of unusable rows is taken of at least this many


@dataclass(frozen=True)
class Room:
    """The tokens that the model's context has for a row."""

    num_tokens: float = math.inf
    cause: str = ""  # completes "Skipped because ..." for a longer row
    for_unseen: float = math.inf  # the most to make room for in rows that are not read before the start


@dataclass(frozen=True)
class Screen:
    """Renders the rows that the model can read, the rewards can score, and no evaluation set holds."""

    renderer: Renderer
    room: Room
    reward_problem: Callable[[Prompt], str | None] | None = None
    eval_prompts: EvalPrompts | None = None

    def render(self, example: Example, id: int, epoch: int, source: str) -> Record:
        """Returns an example's record. Raises Unusable if the row is to be skipped."""
        record = self.renderer.render(example, id, epoch, source)
        if self.eval_prompts and (name := self.eval_prompts.set_of(example, record)):
            raise Excluded(f"its prompt is in the evaluation set {name} (data.train_on_eval would train on it)")
        if num_tokens(record) > self.room.num_tokens:
            raise Unusable(self.room.cause)
        if self.reward_problem and isinstance(record, Prompt) and (problem := self.reward_problem(record)):
            raise Unusable(problem)
        return record


def num_tokens(record: Record) -> int:
    """Counts the tokens of a prompt, with its longest response if it has any."""
    if isinstance(record, Prompt):
        return len(record.token_ids)
    return len(record.prompt.token_ids) + max(len(completion.token_ids) for completion in record.completions)


def is_over_cap(num_unusable: int, num_rows: float, share: float) -> bool:
    """Tells whether too many rows are unusable.
    One stray row is allowed however small the source is, unless the share is 0."""
    return num_unusable > max(share > 0, share * num_rows)


def over_cap(label: str, num_unusable: int, num_rows: int, share: float, details: str) -> UserError:
    return UserError(
        f"{num_unusable:,} of {num_rows:,} rows read from {label} cannot be used, and data.max_skipped_share allows "
        f"{share:g} of them. {details} Mend that, or raise data.max_skipped_share to train without them."
    )


def no_usable_row(label: str, skipped: Counter[str], first: str = "") -> UserError:
    """Returns the error for a source with no usable row. `first` says where its first skipped row is."""
    if not skipped:
        return UserError(f"{label} has no usable row: it is too small to split by data.holdout.")
    return UserError(
        f"{label} has no usable row: skipped {describe_skips(skipped)}." + (f" The first is {first}." if first else "")
    )


def describe_skips(skipped: Counter[str]) -> str:
    common = skipped.most_common(REASONS_SHOWN)
    parts = [f"{count:,} row{'s' * (count > 1)} because {reason}" for reason, count in common]
    rest = skipped.total() - sum(count for _, count in common)
    return "; ".join([*parts, f"{rest:,} for other causes"] if rest else parts)
