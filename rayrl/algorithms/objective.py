"""An algorithm with a run's options: all that the plan and the learner know of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from rayrl.errors import UserError
from rayrl.records import Distribution, Metrics

from .auxiliary import REFERENCE, TEACHER, AuxiliaryModel, Head
from .losses import LossInput, ValueInput
from .options import LossConfig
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
    def head(self) -> Head:
        return self.algorithm.head

    @property
    def auxiliary(self) -> set[AuxiliaryModel]:
        weights = {REFERENCE: self.config.kl_coeff, TEACHER: self.config.distill_coeff}
        return {
            *self.algorithm.auxiliary,
            *(role for role, weight in weights.items() if weight and self.is_regularised),
        }

    @property
    def skips_zeros(self) -> bool:
        others = self.config.kl_coeff or self.config.entropy_coeff or self.config.distill_coeff
        return self.algorithm.scales_with_advantage and not (self.is_regularised and others)

    @property
    def estimates_from_old(self) -> bool:
        return self.config.kl_in_reward and REFERENCE in self.auxiliary

    def estimate(self, samples: Sequence[Any], kl_coeff: float, over_ranks: Callable[[Any], Any]) -> Metrics:
        """Writes each token's advantage, if the algorithm has such. Every rank calls it."""
        estimator = self.algorithm.estimator
        return estimator(samples, self._with(kl_coeff), over_ranks) if estimator else {}

    def denominator(self, num_units: int, num_tokens: int) -> int:
        """Of an update with so many units and trained tokens: on all ranks, and with those that are skipped."""
        if self.algorithm.pairwise or self.config.normalizer == "sequences":
            return num_units
        return num_units * self.max_length if self.config.normalizer == "max_length" else num_tokens

    def total(self, batch: Any, kl_coeff: float) -> Tensor:
        """What a micro-batch adds to its update's loss, before the denominator. `kl_coeff` is this step's."""
        if TEACHER in self.auxiliary:
            batch = _taught(batch, self.config.distill_coeff)
        loss, pairwise = self.algorithm.loss(batch, self.config), self.algorithm.pairwise
        shape = (len(batch.mask) // 2,) if pairwise else tuple(batch.mask.shape)
        if not isinstance(loss, type(batch.mask)) or loss.shape != shape:
            found = f"shape {tuple(loss.shape)}" if isinstance(loss, type(batch.mask)) else type(loss).__name__
            raise UserError(f"The loss function must return a tensor of shape {shape}, but it returned {found}.")
        for term in self.algorithm.terms:
            loss = term(loss, batch, self._with(kl_coeff))
        return loss.sum() if pairwise else self._summed(loss, batch.mask)

    def total_of(self, role: AuxiliaryModel, batch: ValueInput) -> Tensor:
        """The same for a role that is trained."""
        assert role.loss is not None
        return self._summed(role.loss(batch, self.config), batch.mask)

    def _summed(self, loss: Tensor, mask: Tensor) -> Tensor:
        loss = loss.where(mask, 0)
        return (loss / mask.sum(dim=1, keepdim=True) if self.config.normalizer == "sequences" else loss).sum()

    def _with(self, kl_coeff: float) -> LossConfig:
        return self.config.model_copy(update={"kl_coeff": kl_coeff})


def _taught(batch: LossInput, coeff: float) -> LossInput:
    """A + c (log q - log old). The mean of -(log q - log old) estimates KL(old || q)."""
    lead = batch.columns[TEACHER.column] - batch.old_logprobs
    batch.metrics["policy/teacher_kl"] = -lead
    return replace(batch, advantages=batch.advantages + coeff * lead)
