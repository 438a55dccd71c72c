"""What a run's options, and the user's functions, make of its algorithm."""

from dataclasses import replace
from functools import partial

from rayrl.algorithms import ALGORITHMS, AdvantageFunction, LossFunction
from rayrl.algorithms.critic import ignoring_turns
from rayrl.algorithms.objective import Objective
from rayrl.errors import UserError
from rayrl.records import Distribution
from rayrl.user_code import portable

from .schema import Config


def objective_of(
    config: Config, advantage: AdvantageFunction | None = None, loss: LossFunction | None = None
) -> Objective:
    """The config's algorithm, with `advantage` and `loss` in place of its own. It can be sent to any actor."""
    algorithm, sampling = ALGORITHMS[config.algo], config.sampling
    if advantage is not None:
        if algorithm.advantage is None:
            raise UserError(f"algo {config.algo} has no advantages, so it cannot take an advantage function.")
        estimator = algorithm.estimator and partial(ignoring_turns, algorithm.estimator)
        algorithm = replace(algorithm, advantage=portable(advantage, "advantage"), whiten=False, estimator=estimator)
    sampled = Distribution(sampling.temperature, sampling.top_k, sampling.top_p)
    distribution = sampled if algorithm.online else Distribution()
    objective = Objective(algorithm, config.loss, config.longest_completion, distribution)
    return objective if loss is None else objective.with_loss(portable(loss, "loss"))
