"""From the rewards of one group to its advantages."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

Values = NDArray[np.float64]

# Takes the rewards of a group's scored completions, [G], and returns one advantage for each. If it has a parameter
# `group`, that gets the ScoredGroup of those completions.
AdvantageFunction = Callable[..., ArrayLike]

EPSILON = 1e-6


def centered(rewards: Values) -> Values:
    """R - mean."""
    # The mean of equal floats can round away from them, and only an exact zero lets the learner skip a flat group.
    shifted = rewards - rewards[0]
    return shifted - shifted.mean()


def standardized(rewards: Values) -> Values:
    """(R - mean) / (std + 1e-6), with the std over G - 1."""
    deviations = centered(rewards)
    return deviations / (np.sqrt(np.square(deviations).sum() / max(len(rewards) - 1, 1)) + EPSILON)


def leave_one_out(rewards: Values) -> Values:
    """R - the mean of the other G - 1."""
    return centered(rewards) * len(rewards) / max(len(rewards) - 1, 1)


def whitened(advantages: Values, lengths: NDArray[np.int64]) -> Values:
    """A whole step's advantages with mean 0 and std 1 over its tokens."""
    deviations = advantages - np.average(advantages, weights=lengths)
    return deviations / (np.sqrt(np.average(np.square(deviations), weights=lengths)) + EPSILON)


def unchanged(rewards: Values) -> Values:
    """R: the baseline comes later, from a critic."""
    return rewards


def ignored(rewards: Values) -> Values:
    return np.zeros_like(rewards)
