"""What a learner computes on: tokens, and named columns over those that are trained."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayrl.algorithms.auxiliary import SAMPLER, TEACHER
from rayrl.models.vision import ImageIds
from rayrl.records import Dealt, TokenSequence


@dataclass(frozen=True, eq=False)
class Sample:
    """A completion with its prompt: one sequence, or several if an episode's history was rewritten."""

    sequences: tuple[TokenSequence, ...]
    advantage: float = 0.0
    version: int = 0  # of its oldest token
    columns: dict[str, NDArray[np.float32]] = field(default_factory=dict)  # each [T], over the sequences in turn
    row: Mapping[str, Any] | None = None  # of the data, if the loss reads it
    turn_rewards: tuple[tuple[int, float], ...] = ()  # each with the place in the columns of its turn's last token

    @classmethod
    def of(cls, dealt: Dealt, advantage: float, image_ids: ImageIds | None = None) -> "Sample":
        """With `image_ids`, each picture's slots hold its own id."""
        prompt_ids, completion, row, images = dealt
        if images or completion.images:
            assert image_ids is not None
            prompt_ids = image_ids.written(prompt_ids, images)
            completion = replace(completion, token_ids=image_ids.written(completion.token_ids, completion.images))
        columns = {SAMPLER: completion.logprobs[completion.mask]} if len(completion.logprobs) else {}
        if completion.teacher_logprobs:
            columns[TEACHER.column] = np.frombuffer(completion.teacher_logprobs, np.float32)
        episode, sequences = completion.episode, tuple(completion.sequences(prompt_ids))
        earned = (
            zip((end - 1 for end in accumulate(episode.turn_lengths)), episode.turn_rewards, strict=False)
            if episode
            else ()
        )
        return cls(sequences, advantage, completion.first_version, columns, row, tuple(earned))

    @classmethod
    def of_tokens(cls, token_ids: Sequence[int]) -> "Sample":
        """Every token but the first is trained."""
        return cls((TokenSequence(np.array(token_ids, np.int32), np.arange(1, len(token_ids))),))

    @property
    def num_trained(self) -> int:
        return sum(len(sequence.trained) for sequence in self.sequences)
