"""An advantage for each token: the discounted return with a KL penalty at every token, normalised over the batch."""

import numpy as np

import rayrl


def returns_of(reward, kl, kl_coeff, gamma):
    rewards = -kl_coeff * kl.astype(float)
    rewards[-1] += reward
    for t in reversed(range(len(rewards) - 1)):
        rewards[t] += gamma * rewards[t + 1]
    return rewards


def token_advantages(run: rayrl.Session, kl_coeff=0.01, gamma=0.99):
    for groups in run.rollouts():
        batch = run.load(groups)
        run.forward(batch, into="policy")
        run.forward(batch, into="reference", model="reference")
        kls = [
            ours - theirs
            for ours, theirs in zip(run.fetch(batch, "policy"), run.fetch(batch, "reference"), strict=True)
        ]

        rewards = [reward for group in groups for reward in group.rewards]
        returns = [
            None if r is None else returns_of(r, kl, kl_coeff, gamma) for r, kl in zip(rewards, kls, strict=True)
        ]
        every_token = np.concatenate([each for each in returns if each is not None])
        mean, std = every_token.mean(), every_token.std() + 1e-6
        normalised = (None if each is None else (each - mean) / std for each in returns)
        advantages = [[next(normalised) for _ in group.rewards] for group in groups]

        for minibatch in run.load(groups, advantages, minibatches=run.config.learner.updates_per_step):
            run.forward_backward(minibatch)
            run.optim_step()
        run.sync()
        run.end_step({"returns/mean": mean, "returns/kl": np.concatenate(kls).mean()})


def main(overrides=None):
    options = {"algo": "reinforce_pp", "output_dir": "runs/loop_token_advantages"}
    return rayrl.train(rayrl.load_config("quickstart", options | (overrides or {})), loop=token_advantages)


if __name__ == "__main__":
    main()
