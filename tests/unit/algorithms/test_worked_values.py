"""The critic, the teacher, reward models and the corrections for mismatch, on values that were worked out by hand."""

import numpy as np
import pytest
import torch

import rayrl
from rayrl.algorithms import LossInput
from rayrl.algorithms.critic import from_values, value_loss
from rayrl.algorithms.losses import ValueInput, bradley_terry_loss, dppo_loss, importance_weight
from rayrl.algorithms.options import LossConfig
from rayrl.config.objective import objective_of
from rayrl.learners.sample import Sample
from rayrl.records import Completion, Episode, Prompt


def one_row(pi, mu=None, advantage=1.0, **columns):
    logprobs = torch.tensor([pi]).log().requires_grad_()
    old = logprobs.detach()
    columns |= {"old_truncated_logprobs": old, "sampler_logprobs": torch.tensor([mu or pi]).log()}
    return LossInput(logprobs, old, None, torch.tensor([[advantage]]), torch.ones_like(old, dtype=bool), {}, columns)


def estimated(values, reward=1.0, turns=None, **options):
    mask = np.array([True, False, False, *[True] * (len(values) - 1)])  # with an observation after the first token
    episode = turns and Episode("done", turn_lengths=(1, len(values) - 1), turn_rewards=turns)
    completion = Completion(np.ones(len(mask), np.int32), np.zeros(0, np.float32), mask, episode=episode)
    sample = Sample.of(Prompt(0, 0, (1,), "", ""), completion, reward)
    sample.columns["values"] = np.array(values, np.float32)
    from_values([sample], LossConfig(**options), lambda value: value)
    return sample.columns["advantages"], sample.columns["returns"]


def test_gae_steps_over_observations_and_only_the_advantages_are_whitened():
    advantages, targets = estimated([0.5, 0.6, 0.8], gae_lambda=0.5)
    assert targets == pytest.approx([0.75, 0.9, 1]) and advantages == pytest.approx([0, 1.2247, -1.2247], abs=1e-3)


def test_a_turns_reward_lands_on_its_last_token_and_the_rest_on_the_last_of_all():
    assert estimated([0, 0, 0], 10, (3, 5), gamma=0)[1] == pytest.approx([3, 0, 7])


def test_vapos_lambda_grows_with_the_length_and_leaves_the_targets_whole():
    advantages, targets = estimated([0] * 100, gae_length_alpha=0.05)
    assert (targets == 1).all() and (advantages[-2] - advantages[0]) / (
        advantages[-1] - advantages[0]
    ) == pytest.approx(0.8)
    assert len(set(estimated([0] * 20, gae_length_alpha=0.05)[0][:-1])) == 1


def test_a_clipped_value_has_no_gradient():
    values = torch.tensor([[0.9, 0.6]], requires_grad=True)
    columns = {"values": torch.full((1, 2), 0.5), "returns": torch.ones(1, 2)}
    loss = value_loss(ValueInput(values, None, {}, columns), LossConfig(value_clip=0.2))
    assert loss[0].tolist() == pytest.approx([0.045, 0.08])
    assert torch.autograd.grad(loss.sum(), values)[0][0].tolist() == pytest.approx([0, -0.4])


@pytest.mark.parametrize(
    ("row", "centering", "expected"), [({}, 0, 0.3133), ({"margin": 0.5}, 0, 0.4741), ({"margin": 0.5}, 0.01, 0.5141)]
)
def test_bradley_terry(row, centering, expected):
    batch = ValueInput(torch.tensor([[1.5], [0.5]]), None, rows=[row, row])
    assert bradley_terry_loss(batch, LossConfig(centering_coeff=centering)).item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("algo", "task", "expected"), [("distill", 0.0, -0.6931), ("dapo", 0.5, -0.1931)])
def test_the_teachers_advantage(algo, task, expected):
    objective = objective_of(rayrl.load_config(None, {"algo": algo, "loss.distill_coeff": 1}))
    batch = one_row([0.5], advantage=task, teacher_logprobs=torch.tensor([[0.25]]).log())
    assert -objective.total(batch, 0).item() == pytest.approx(expected, abs=1e-4)


def test_the_band_includes_its_ends():
    weights = importance_weight(
        one_row([1.0]), torch.tensor([0.4, 1, 1.5, 6]).log(), LossConfig(importance_band=(1, 5))
    )
    assert weights.tolist() == pytest.approx([0, 1, 1.5, 0])


@pytest.mark.parametrize("divergence", ["tv", "kl"])
def test_dppo_drops_a_token_only_for_moving_far_in_its_advantages_direction(divergence):
    config, mu, pi = LossConfig(dppo_divergence=divergence), [0.01, 0.5, 0.75, 1.0], [0.05, 0.75, 0.5, 1.0]
    assert dppo_loss(one_row(pi, mu), config)[0].tolist() == pytest.approx([-5, 0, -2 / 3, -1])
    loss = dppo_loss(batch := one_row(pi, mu, -1.0), config)
    assert loss[0].tolist() == pytest.approx([5, 1.5, 0, 1])
    assert torch.autograd.grad(loss.sum(), batch.logprobs)[0][0].tolist() == pytest.approx([5, 1.5, 0, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algo": "ppo", "sampling.group_size": 1, "sampling.mode": "oversample"}, "zero variance"),
        ({"algo": "distill", "loss.distill_coeff": 0}, "cannot be 0"),
        ({"loss.importance_band": [5, 0.5]}, "LOW and HIGH"),
        ({"loss.importance_band": 0.5}, "LOW and HIGH"),
    ],
)
def test_options_that_would_do_nothing_are_refused(options, message):
    with pytest.raises(rayrl.UserError, match=message):
        rayrl.load_config(None, options)
