"""What a learner computes on: tokens, and named columns over those that are trained."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rayrl.algorithms.roles import SAMPLER
from rayrl.records import Completion


class Strand(NamedTuple):
    """One sequence as an engine read and wrote it, cut after the last trained token."""

    token_ids: NDArray[np.int32]
    trained: NDArray[np.int64]  # positions in `token_ids`


@dataclass(frozen=True, eq=False)
class Sample:
    """A completion with its prompt: one strand, or several if an episode's history was rewritten."""

    strands: tuple[Strand, ...]
    advantage: float = 0.0
    version: int = 0  # of its oldest token
    columns: dict[str, NDArray[np.float32]] = field(default_factory=dict)  # each [T], over the strands in turn
    row: Mapping[str, Any] | None = None  # of the data, if the loss reads it

    @classmethod
    def of(
        cls, prompt_ids: NDArray[np.int32], completion: Completion, row: Mapping[str, Any] | None, advantage: float
    ) -> "Sample":
        columns = {SAMPLER: completion.logprobs[completion.mask]} if len(completion.logprobs) else {}
        return cls(tuple(_strands(prompt_ids, completion)), advantage, completion.first_version, columns, row)

    @classmethod
    def of_tokens(cls, token_ids: Sequence[int]) -> "Sample":
        """Every token but the first is trained."""
        return cls((Strand(np.array(token_ids, np.int32), np.arange(1, len(token_ids))),))

    @property
    def num_trained(self) -> int:
        return sum(len(strand.trained) for strand in self.strands)


def _strands(prompt_ids: NDArray[np.int32], completion: Completion) -> Iterator[Strand]:
    held = prompt_ids
    for (start, kept), (end, _) in pairwise([(0, len(held)), *completion.forks, (len(completion.mask), 0)]):
        held = np.concatenate([held[:kept], completion.token_ids[start:end]], dtype=np.int32)
        if len(trained := np.flatnonzero(completion.mask[start:end]) + kept):
            assert trained[0], "nothing predicts a sequence's first token"
            yield Strand(held[: trained[-1] + 1], trained)
