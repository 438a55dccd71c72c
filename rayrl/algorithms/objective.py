"""An algorithm with a run's options: all that the plan and the learner know of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from rayrl.errors import UserError
from rayrl.records import Distribution

from .losses import LossInput
from .options import LossConfig
from .roles import REFERENCE, Role
from .table import Algorithm
from .terms import add_kl

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Objective:
    algorithm: Algorithm
    config: LossConfig
    max_length: int  # of a completion
    distribution: Distribution  # that the samples came from

    @property
    def is_regularised(self) -> bool:
        """Whether `kl_coeff` and `entropy_coeff` apply."""
        return add_kl in self.algorithm.terms

    @property
    def roles(self) -> set[Role]:
        return {*self.algorithm.roles, *([REFERENCE] if self.is_regularised and self.config.kl_coeff else [])}

    @property
    def skips_zeros(self) -> bool:
        others = self.is_regularised and (self.config.kl_coeff or self.config.entropy_coeff)
        return self.algorithm.scales_with_advantage and not others

    def denominator(self, num_units: int, num_tokens: int) -> int:
        """Of an update with so many units and trained tokens: on all ranks, and with those that are skipped."""
        if self.algorithm.pairwise or self.config.normalizer == "sequences":
            return num_units
        return num_units * self.max_length if self.config.normalizer == "max_length" else num_tokens

    def total(self, batch: LossInput, kl_coeff: float) -> Tensor:
        """What a micro-batch adds to its update's loss, before the denominator. `kl_coeff` is this step's."""
        loss, pairwise = self.algorithm.loss(batch, self.config), self.algorithm.pairwise
        shape = (len(batch.mask) // 2,) if pairwise else tuple(batch.mask.shape)
        if not isinstance(loss, type(batch.mask)) or loss.shape != shape:
            found = f"shape {tuple(loss.shape)}" if isinstance(loss, type(batch.mask)) else type(loss).__name__
            raise UserError(f"The loss function must return a tensor of shape {shape}, but it returned {found}.")
        for term in self.algorithm.terms:
            loss = term(loss, batch, self.config.model_copy(update={"kl_coeff": kl_coeff}))
        if pairwise:
            return loss.sum()
        loss = loss.where(batch.mask, 0)
        return (loss / batch.lengths if self.config.normalizer == "sequences" else loss).sum()
