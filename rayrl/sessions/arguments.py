"""Checks the plain arguments of a session's calls, before anything is sent to an actor."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from rayrl.algorithms import LOSSES, LossFunction
from rayrl.algorithms.losses import PAIR_LOSSES, POLICY_LOSSES, sft_loss
from rayrl.algorithms.objective import Objective
from rayrl.errors import UserError
from rayrl.records import Metrics
from rayrl.user_code import portable

from .handles import Placed


def checked_count(value: Any, name: str) -> int:
    if not isinstance(value, int | np.integer) or value < 1:
        raise UserError(f"`{name}` must be a whole number of at least 1, not {value!r}.")
    return int(value)


def checked_rate(lr: Any) -> float:
    if not (isinstance(lr, Real) and 0 <= float(lr) < math.inf):
        raise UserError(f"lr must be a number of at least 0, not {lr!r}.")
    return float(lr)


def checked_loss(loss: LossFunction | str | None, objective: Objective, batch: Placed) -> LossFunction | None:
    """Returns the loss as it can be sent to the learners."""
    if isinstance(loss, str) and loss not in LOSSES:
        raise UserError(f"`loss` is a function, or one of {', '.join(LOSSES)}; not {loss!r}.")
    function = LOSSES[loss] if isinstance(loss, str) else None if loss is None else portable(loss, "loss")
    used = (objective.with_loss(function) if function else objective).algorithm.loss
    if not batch.has_advantages and used in (*POLICY_LOSSES, *PAIR_LOSSES):
        raise UserError(
            f"{used.__name__} needs advantages, and this batch has none. Sample several completions of each prompt and "
            "score them, give `advantages`, or use another loss, such as sft_loss."
        )
    if used is sft_loss and batch.is_weighted:
        raise UserError(
            "sft_loss would ignore this batch's advantages. Give None to leave a completion out, or use a loss that "
            "weights, such as `lambda batch, config: -batch.advantages * batch.logprobs`."
        )
    return function


def checked_metrics(metrics: Mapping[str, Any] | None) -> Metrics:
    if not isinstance(metrics, Mapping | None):
        raise UserError(f"end_step takes a dict of numbers by name, not {metrics!r:.80}.")
    metrics = {name: value for name, value in (metrics or {}).items() if value is not None}
    for name, value in metrics.items():
        if not isinstance(name, str) or name == "step":
            raise UserError(f"A metric's name is any text but `step`, not {name!r}.")
        if not (isinstance(value, Real) or getattr(value, "ndim", None) == 0):
            raise UserError(f"The metric {name} must be a number, not {value!r:.60}.")
    return {name: float(value) for name, value in metrics.items()}
