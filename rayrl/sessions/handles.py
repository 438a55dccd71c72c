"""What a loop holds in place of tokens, which stay in Ray's store or on the learners' ranks."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import ray

from rayrl.algorithms.sharding import Shard
from rayrl.errors import UserError
from rayrl.records import Completion, GroupMetadata, GroupSummary, Key, Prompt, ScoredGroup


class Group:
    """A prompt with its completions. Only `completions` brings their tokens to the loop.

    `rewards` are what each completion is trained on: its score with any shaping and penalties, or None if it has no
    score. A loop may change them before `load`.
    """

    def __init__(
        self,
        prompt: Prompt,
        summary: GroupSummary | None = None,
        metadata: GroupMetadata | None = None,
        ref: Any = None,
    ) -> None:
        self.prompt = prompt
        self._summary, self._metadata = summary, metadata
        self.rewards: list[float | None] = list(found.rewards) if (found := metadata or summary) else []
        self._rows: Sequence[Mapping[str, Any]] = ()  # of token sequences
        self._ref = ref  # of its record in Ray's store
        self._record: Any = None  # once it is in this process
        self._read: Callable[[Group], Any] | None = None
        self._was_loaded = False

    @classmethod
    def of_row(cls, record: ScoredGroup) -> "Group":
        """Wraps a row whose completions were not sampled, and so are in this process."""
        group = cls(record.prompt, metadata=record.metadata)
        group._record = record
        return group

    @property
    def scores(self) -> list[float | None]:
        """What each completion scored, before shaping and penalties."""
        return list(self._summary.scores) if self._summary else list(self.rewards)

    @property
    def lengths(self) -> list[int]:
        """The number of tokens that each completion has to train on."""
        return list(self._metadata.num_trained if self._metadata else self._summary.lengths if self._summary else ())

    @property
    def completions(self) -> Sequence[Completion]:
        """Each has `text`, `token_ids`, `logprobs`, `mask` and `finish_reason`."""
        if self._record is None:
            if self._read is None:
                raise UserError("A dropped group has only its prompt, rewards, scores and lengths.")
            self._record = self._read(self)
        return self._record.completions

    def _current_metadata(self) -> GroupMetadata:
        """Returns the metadata with `rewards` as they now are."""
        assert self._metadata
        rewards, count = np.array(self.rewards, float), len(self._metadata.lengths)
        if rewards.shape != (count,) or np.isinf(rewards).any():
            raise UserError(f"A group's `rewards` must be {count} finite numbers or None, not {self.rewards!r:.80}.")
        return replace(self._metadata, rewards=tuple(None if np.isnan(each) else each for each in rewards.tolist()))

    def _stored(self) -> Any:
        """Returns the reference to its record in Ray's store, where one from an earlier session is put first."""
        if self._ref is None:
            self._ref = ray.put(self._record)
        return self._ref

    def __repr__(self) -> str:
        return f"Group(prompt={self.prompt.content!r:.60}, rewards={self.rewards})"


class Rollouts(list[Group]):
    """The groups of one step. `dropped` are those that were scored since the last such list and are not to be trained
    on, such as the zero-variance ones."""

    def __init__(self, groups: Iterable[Group], dropped: Iterable[Group] = ()) -> None:
        super().__init__(groups)
        self.dropped = list(dropped)


@dataclass(frozen=True, eq=False)
class Placed:
    """What the controller knows of a batch on the ranks. They hold it for as long as this object lives."""

    number: int
    keys: Sequence[Key]  # of every completion, in order
    minibatches: Sequence[Sequence[Key]]
    has_advantages: bool
    is_weighted: bool

    @classmethod
    def of(cls, number: int, groups: Sequence[Group], shards: Sequence[Shard]) -> "Placed":
        keys = [(g, i) for g, group in enumerate(groups) for i in range(len(group.lengths))]
        by_rank = zip(*(shard.minibatches for shard in shards), strict=True)
        minibatches = [sorted(key for part in parts for unit in part.units for key in unit) for parts in by_rank]
        return cls(number, keys, minibatches, shards[0].has_advantages, shards[0].is_weighted)


@dataclass(frozen=True)
class Batch:
    """Completions on the learners' ranks. Iterating gives its minibatches, each a Batch, epoch after epoch."""

    _placed: Placed = field(repr=False)
    _index: int | None = None  # of the minibatch

    def __len__(self) -> int:
        return len(self._placed.minibatches) if self._index is None else 1

    def __iter__(self) -> Iterator["Batch"]:
        return (self[number] for number in range(len(self)))

    def __getitem__(self, number: int) -> "Batch":
        index = range(len(self))[operator.index(number)]
        return Batch(self._placed, index) if self._index is None else self
