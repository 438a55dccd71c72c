"""Self-distillation: the policy, shown the answer as a hint, is the teacher of the tokens that it wrote without one.

A token's advantage is log p(token | hint) - log p(token), which descends the reverse KL to the hinted policy. The
rewards are only logged. It takes a model that is large enough to make use of a hint.
"""

import numpy as np

import rayrl


def with_hint(run, group):
    """The group's completions as token sequences that follow a prompt with the hint."""
    assert not group.completions[0].episode, "an episode's tokens do not simply follow its prompt"
    prompt = run.tokenize(f"{group.prompt.content}\nHint: the answer is {group.prompt.answer}.")
    return [
        {"token_ids": [*prompt, *completion.token_ids], "mask": [False] * len(prompt) + list(completion.mask)}
        for completion in group.completions
    ]


def logprobs_of(run, sequences):
    batch = run.load(sequences)
    run.forward(batch, into="logprobs")
    return run.fetch(batch, "logprobs")


def self_distillation(run: rayrl.Session):
    for groups in run.rollouts():
        teacher = logprobs_of(run, [sequence for group in groups for sequence in with_hint(run, group)])
        leads = [hinted - own for hinted, own in zip(teacher, logprobs_of(run, groups), strict=True)]
        in_order = iter(leads)
        advantages = [[next(in_order) for _ in group.rewards] for group in groups]

        for minibatch in run.load(groups, advantages, minibatches=run.config.learner.updates_per_step):
            run.forward_backward(minibatch)
            run.optim_step()
        run.sync()
        run.end_step({"policy/teacher_kl": -np.concatenate(leads).mean()})


def main(overrides=None):
    options = {"sampling.mode": "off", "output_dir": "runs/loop_self_distillation"}
    return rayrl.train(rayrl.load_config("quickstart", options | (overrides or {})), loop=self_distillation)


if __name__ == "__main__":
    main()
