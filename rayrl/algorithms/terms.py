"""What is done to an algorithm's loss, or a user's, once it is known for each token."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from .auxiliary import OLD_TRUNCATED, SAMPLER
from .losses import LossInput, importance_weight, kl_penalty
from .options import LossConfig

if TYPE_CHECKING:
    from torch import Tensor

Term = Callable[["Tensor", LossInput, LossConfig], "Tensor"]


def add_kl(loss: Tensor, batch: LossInput, config: LossConfig) -> Tensor:
    if batch.ref_logprobs is None:
        return loss
    penalty = kl_penalty(batch, config)  # which also reports it
    return loss if config.kl_in_reward else loss + config.kl_coeff * penalty


def report_kl(loss: Tensor, batch: LossInput, config: LossConfig) -> Tensor:
    kl_penalty(batch, config)
    return loss


def add_entropy(loss: Tensor, batch: LossInput, config: LossConfig) -> Tensor:
    return loss - config.entropy_coeff * batch.entropy if config.entropy_coeff else loss


def correct_for_the_sampler(loss: Tensor, batch: LossInput, config: LossConfig) -> Tensor:
    """Weights each token by old / sampler. Tokens that no engine sampled have no such weight."""
    if not (config.importance_cap or config.importance_band) or SAMPLER not in batch.columns:
        return loss
    return loss * importance_weight(
        batch, batch.columns.get(OLD_TRUNCATED, batch.old_logprobs) - batch.columns[SAMPLER], config
    )


POLICY_TERMS = (add_kl, add_entropy, correct_for_the_sampler)
