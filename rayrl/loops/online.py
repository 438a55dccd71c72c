"""The online loop: the policy gradients, PPO, distillation and Online DPO. To change it, copy it."""

from rayrl.sessions import Session


def train_online(run: Session) -> None:
    options = run.config.learner
    for groups in run.rollouts():  # sampled, scored and filtered ahead, within max_staleness
        # With no `advantages` and no `loss`, both are the algorithm's. The old policy is that of this moment.
        batch = run.load(groups, minibatches=options.updates_per_step, epochs=options.passes_per_step)
        for minibatch in batch:
            run.forward_backward(minibatch)
            run.optim_step()
        run.sync()
        run.end_step()  # logs; evaluates and saves when due
