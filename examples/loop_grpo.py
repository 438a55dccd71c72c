"""GRPO from the primitives. It gives the weights of `--algo grpo`: copy it, and change what you like.

Run this file, or: rayrl train --config quickstart --algo grpo --loop examples/loop_grpo.py:grpo
"""

import numpy as np

import rayrl
from rayrl.algorithms import ppo_loss


def advantages_of(group):
    rewards = np.array(group.rewards, float)  # NaN where a completion has no score, which leaves it out
    return (rewards - np.nanmean(rewards)) / (np.nanstd(rewards, ddof=1) + 1e-6)


def grpo(run: rayrl.Session):
    """It is called again after a rollback or a resume, so it needs no `try`."""
    for groups in run.rollouts():  # sampled, scored and filtered ahead, within max_staleness
        advantages = [advantages_of(group) for group in groups]
        batch = run.load(groups, advantages, minibatches=run.config.learner.updates_per_step)
        for minibatch in batch:
            run.forward_backward(minibatch, loss=ppo_loss)  # its ratio is to the policy at `load`
            run.optim_step()
        run.sync()  # the engines get the new weights
        run.end_step()  # logs; evaluates and saves when due


def main(overrides=None):
    config = rayrl.load_config("quickstart", {"algo": "grpo", "output_dir": "runs/loop_grpo"} | (overrides or {}))
    return rayrl.train(config, loop=grpo)


if __name__ == "__main__":
    main()
