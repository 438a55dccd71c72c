"""A group's advantages: from its rewards by a formula or the user's function, or as a loop gives them."""

import inspect
import math
import traceback
from collections.abc import Callable, Sequence, Sized
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rayrl.errors import RunError, UserError
from rayrl.records import GroupMetadata

Values = NDArray[np.float64]

# Takes the rewards of a group's scored completions, [G], and returns one advantage for each. If it has a parameter
# `group`, that gets the ScoredGroup of those completions.
AdvantageFunction = Callable[..., ArrayLike]

EPSILON = 1e-6


def centered(rewards: Values) -> Values:
    """R - mean."""
    # The mean of equal floats can round away from them, and only an exact zero lets the learner skip a group.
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
    """A whole batch's advantages with mean 0 and std 1 over its tokens."""
    deviations = advantages - np.average(advantages, weights=lengths)
    return deviations / (np.sqrt(np.average(np.square(deviations), weights=lengths)) + EPSILON)


def unchanged(rewards: Values) -> Values:
    """R: the baseline comes later, from a critic."""
    return rewards


def ignored(rewards: Values) -> Values:
    """0: a teacher gives the whole advantage."""
    return np.zeros_like(rewards)


ADVANTAGES = {each.__name__: each for each in (centered, standardized, leave_one_out)}


def asks_for_group(function: AdvantageFunction | None) -> bool:
    try:
        _, *others = inspect.signature(function).parameters.values() if function else [None]
    except ValueError:  # a NumPy function may have no signature
        return False
    return any(p and p.name == "group" and (p.default is p.empty or p.default is None) for p in others)


def group_advantages(function: AdvantageFunction | None, group: GroupMetadata) -> dict[int, float]:
    """Returns the advantage of each completion that has a reward, by its place. Without a function it is 1."""
    rewards, row = group.scored, group.prompt_id
    if function is None or not rewards:
        return dict.fromkeys(rewards, 1.0)
    try:
        result = function(np.array(list(rewards.values()), np.float64))
    except UserError:
        raise
    except Exception as error:
        raise RunError(f"The advantage function failed on row {row}:\n{traceback.format_exc()}") from error
    values: Any = result.tolist() if hasattr(result, "tolist") else result
    fits = isinstance(values, list | tuple) and len(values) == len(rewards)
    if not fits or not all(isinstance(value, Real) and math.isfinite(value) for value in values):
        raise UserError(
            f"The advantage function must return {len(rewards)} finite numbers for the rewards "
            f"{list(rewards.values())} of row {row}, but it returned {result!r}."
        )
    return dict(zip(rewards, map(float, values), strict=True))


def given_advantages(given: Any, groups: Sequence[GroupMetadata]) -> list[dict[int, Values]]:
    """Checks a loop's advantages, and returns them by group and place. It leaves out a completion whose advantage is
    None, or is NaN because it has no reward."""
    _require_length(given, len(groups), "advantages", "a list for each group")
    checked: list[dict[int, Values]] = [{} for _ in groups]
    for g, (group, values) in enumerate(zip(groups, given, strict=True)):
        _require_length(values, len(group.lengths), f"advantages[{g}]", "a number or an array for each completion")
        for i, value in enumerate(values):
            if value is None:
                continue
            array = token_values(value, {group.lengths[i], group.num_trained[i]}, f"advantages[{g}][{i}]")
            if np.isfinite(array).all():
                checked[g][i] = array
            elif not (group.scored and group.rewards[i] is None):
                raise UserError(f"advantages[{g}][{i}] is not finite. To leave a completion out, give None for it.")
    return checked


def token_values(value: Any, lengths: set[int], name: str) -> Values:
    """Returns `value` as a number, or as an array of one of these lengths."""
    array = np.asarray(value.float().detach().cpu() if hasattr(value, "detach") else value)
    if array.dtype.kind not in "biuf" or array.shape not in {(), *((length,) for length in lengths)}:
        found = f"has shape {array.shape}" if array.dtype.kind in "biuf" else f"is {value!r:.60}"
        counts = f", or {' or '.join(map(str, sorted(lengths)))} numbers, one for each token" if lengths else ""
        raise UserError(f"{name} must be a number{counts}, but it {found}.")
    return array.astype(np.float64)


def _require_length(values: Any, length: int, name: str, what: str) -> None:
    is_list = isinstance(values, Sized) and getattr(values, "ndim", None) != 0 and not isinstance(values, str | dict)
    if not is_list or len(values) != length:
        found = f"has {len(values)}" if is_list else f"is {values!r:.60}"
        raise UserError(f"{name} needs {what}, {length} in all, but it {found}.")
