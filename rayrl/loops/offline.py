"""The offline loop: SFT, DPO and reward models. To change it, copy it."""

from rayrl.sessions import Session


def train_offline(run: Session) -> None:
    options = run.config.learner
    for rows in run.rollouts():  # here each group is a row of the data, with its one or two responses
        for minibatch in run.load(rows, minibatches=options.updates_per_step, epochs=options.passes_per_step):
            run.forward_backward(minibatch)
            run.optim_step()
        run.end_step()
