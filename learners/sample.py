"""What a learner computes on: tokens, and named columns over those that are trained."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayrl.algorithms.roles import SAMPLER
from rayrl.records import Completion


@dataclass(frozen=True, eq=False)
class Sample:
    """A prompt and one completion, cut after the last trained token."""

    token_ids: NDArray[np.int32]
    trained: NDArray[np.int64]  # [T], positions in `token_ids`
    advantage: float = 0.0
    version: int = 0  # of its oldest token
    columns: dict[str, NDArray[np.float32]] = field(default_factory=dict)  # each [T]
    row: Mapping[str, Any] | None = None  # of the data, if the loss reads it

    @classmethod
    def of(
        cls, prompt_ids: NDArray[np.int32], completion: Completion, row: Mapping[str, Any] | None, advantage: float
    ) -> "Sample":
        assert len(prompt_ids), "nothing predicts a sequence's first token"
        trained = np.flatnonzero(completion.mask)
        token_ids = np.concatenate([prompt_ids, completion.token_ids[: trained[-1] + 1]], dtype=np.int32)
        columns = {SAMPLER: completion.logprobs[trained]} if len(completion.logprobs) else {}
        return cls(token_ids, trained + len(prompt_ids), advantage, completion.first_version, columns, row)

    @classmethod
    def of_tokens(cls, token_ids: Sequence[int]) -> "Sample":
        """Every token but the first is trained."""
        return cls(np.array(token_ids, np.int32), np.arange(1, len(token_ids)))
