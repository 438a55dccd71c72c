"""Measures whether bfloat16 can hold what a run has learned."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

MAX_LOSS = 0.1


class Rounding(NamedTuple):
    """Two squared distances from the trained weights."""

    error: float = 0.0  # to their nearest in bfloat16
    learned: float = 0.0  # to the starting weights

    @classmethod
    def of(cls, start: Tensor, trained: Tensor, weight: float = 1) -> "Rounding":
        return cls(*(weight * float((trained - other).square().sum()) for other in (trained.bfloat16(), start)))

    @classmethod
    def total(cls, parts: Iterable["Rounding"]) -> "Rounding":
        return cls(*map(sum, zip(*parts, strict=True)))

    @property
    def loses_too_much(self) -> bool:
        return self.error > MAX_LOSS**2 * self.learned
