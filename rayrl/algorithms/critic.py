"""PPO's critic: its loss, and the advantages that its values give. A column holds only the trained tokens, so
observations are stepped over."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from rayrl.records import Metrics

from .advantages import EPSILON, Values
from .auxiliary import OLD, REFERENCE, TOKEN_ADVANTAGES, AuxiliaryModel
from .losses import ValueInput
from .options import LossConfig

if TYPE_CHECKING:
    from torch import Tensor

VALUES, RETURNS = "values", "returns"

# Writes each sample's TOKEN_ADVANTAGES, and returns metrics. It gets a rank's samples, and a way to sum over all ranks.
Estimator = Callable[[Sequence[Any], LossConfig, Callable[[Values], Values]], Metrics]


def value_loss(batch: ValueInput, config: LossConfig) -> Tensor:
    """max((V - target)^2, (clip(V, V_old +- e) - target)^2) / 2."""
    old, error = batch.columns[VALUES], (batch.values - batch.columns[RETURNS]).square()
    bounded = batch.values.detach().clamp(old - config.value_clip, old + config.value_clip)
    bounded_error = (bounded - batch.columns[RETURNS]).square()
    is_clipped = batch.metrics["critic/clip_share"] = bounded_error > error
    return error.where(~is_clipped, bounded_error) / 2


CRITIC = AuxiliaryModel(VALUES, "critic.name", "value", value_loss)


def gae(rewards: Values, values: Values, gamma: float, lam: float) -> Values:
    """A_t = r_t + gamma V_next - V_t + gamma lambda A_next, with V = 0 after the end."""
    advantages, running = (rewards + gamma * np.append(values[1:], 0) - values).tolist(), 0.0
    for t in reversed(range(len(advantages))):
        advantages[t] = running = advantages[t] + gamma * lam * running
    return np.array(advantages)


def from_values(samples: Sequence[Any], config: LossConfig, over_ranks: Callable[[Values], Values]) -> Metrics:
    """Writes each sample's returns, and its GAE advantages, whitened over the batch."""
    found = [(np.zeros(0),) * 3, *(_estimate(sample, config) for sample in samples)]
    advantages, returns, values = map(np.concatenate, zip(*found, strict=True))
    columns = np.stack([advantages, returns, returns - values, values])
    count = over_ranks(np.array([len(values)], np.float64))[0]
    if not count:
        return {}
    means = over_ranks(columns.sum(axis=1)) / count
    variances = over_ranks(np.square(columns - means[:, None]).sum(axis=1)) / count
    for sample, (own, targets, _) in zip(samples, found[1:], strict=True):
        white = (own - means[0]) / (np.sqrt(variances[0]) + EPSILON)
        sample.columns.setdefault(TOKEN_ADVANTAGES, white.astype(np.float32))  # a loop may have given its own
        sample.columns.setdefault(RETURNS, targets.astype(np.float32))
    explained = {"critic/explained_variance": float(1 - variances[2] / variances[1])} if variances[1] > 1e-12 else {}
    return {"critic/mean_return": float(means[1]), "critic/mean_value": float(means[3]), **explained}


def ignoring_turns(estimator: Estimator, samples: Sequence[Any], *rest: Any) -> Metrics:
    """Runs the estimator without the turns' rewards, which a user's advantage function replaces.
    The copies share their columns."""
    return estimator([replace(sample, turn_rewards=()) for sample in samples], *rest)


def _estimate(sample: Any, config: LossConfig) -> tuple[Values, Values, Values]:
    """Returns advantages, the critic's targets and its values. Reward that no turn earned goes on the last token."""
    values = sample.columns[VALUES].astype(np.float64)
    rewards = np.zeros(len(values))
    for place, reward in sample.turn_rewards:
        rewards[place] += reward
    rewards[-1] += sample.advantage - rewards.sum()
    if config.kl_in_reward and REFERENCE.column in sample.columns:
        rewards -= config.kl_coeff * (sample.columns[OLD.column] - sample.columns[REFERENCE.column])
    if config.gae_length_alpha:  # VAPO
        lam = 1 - 1 / max(config.gae_length_alpha * len(values), 1)
        return gae(rewards, values, config.gamma, lam), gae(rewards, values, config.gamma, 1) + values, values
    advantages = gae(rewards, values, config.gamma, config.gae_lambda)
    return advantages, advantages + values, values
