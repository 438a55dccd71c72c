"""Hand-worked values of each formula."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch

from rayrl.algorithms import ALGORITHMS, LossInput, losses
from rayrl.algorithms.advantages import whitened
from rayrl.algorithms.options import LossConfig
from rayrl.config.model import OptimConfig
from rayrl.config.schema import Config
from rayrl.sessions.schedules import adapt_kl_coeff, learning_rate


def batch_of(log_ratios, advantages=(1.0,)):
    """`old` and `ref` are at -2, and the policy `log_ratios` above them."""
    logprobs = (torch.tensor(log_ratios, dtype=torch.float64) - 2).requires_grad_()
    base = torch.full_like(logprobs, -2)
    return LossInput(logprobs, base, base, torch.tensor(advantages, dtype=torch.float64)[:, None], base < 0)


def value_and_slope(terms, batch):
    return terms.flatten().tolist(), torch.autograd.grad(terms.sum(), batch.logprobs)[0].flatten().tolist()


def test_imports_no_torch():
    code = "import sys, rayrl.algorithms.sharding; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("algo", "best", "rest"), [("grpo", 1.5, -0.5), ("dr_grpo", 0.75, -0.25), ("rloo", 1, -1 / 3)])
def test_advantages(algo, best, rest):
    advantage = ALGORITHMS[algo].advantage
    assert advantage(np.array([1.0, 0, 0, 0])) == pytest.approx([best, rest, rest, rest], abs=1e-5)
    assert not advantage(np.full(7, 0.35)).any()
    assert not advantage(np.full(3, 0.1)).any()
    assert advantage(np.array([3.0])).tolist() == [0]


def test_whitening_counts_tokens():
    assert whitened(np.array([1.0, -1.0]), np.array([1, 4])) == pytest.approx([2, -0.5], abs=1e-5)


@pytest.mark.parametrize(
    ("ratio", "advantage", "dual_clip", "objective", "slope", "clipped"),
    [
        (1.5, 1, None, 1.28, 0, "high"),
        (1.25, 1, None, 1.25, 1.25, None),
        (0.5, 1, None, 0.5, 0.5, None),
        (0.5, -1, None, -0.8, 0, "low"),
        (5, -1, None, -5, -5, None),
        (5, -1, 3, -3, 0, None),
    ],
)
def test_dapos_clips(ratio, advantage, dual_clip, objective, slope, clipped):
    batch, config = batch_of([[math.log(ratio)]], [advantage]), Config(algo="dapo", loss={"dual_clip": dual_clip})
    assert value_and_slope(-losses.ppo_loss(batch, config.loss), batch) == (
        pytest.approx([objective]),
        pytest.approx([slope]),
    )
    for side in ("low", "high"):
        assert batch.metrics[f"policy/clip_{side}_share"].item() == (side == clipped)


def test_clips_of_zero_keep_the_on_policy_gradient():
    batch = batch_of([[0.0], [0.0]], [1, -1])
    assert value_and_slope(losses.ppo_loss(batch, LossConfig(clip_low=0, clip_high=0)), batch)[1] == [-1, 1]


def test_gspo_clips_whole_sequences():
    batch = batch_of([[0.5, -0.5], [0.5, -0.4]], [1, 1])
    values, slopes = value_and_slope(-losses.gspo_loss(batch, Config(algo="gspo").loss), batch)
    assert values == pytest.approx([1, 1, 1.0004, 1.0004])
    assert slopes == pytest.approx([1, 1, 0, 0])


def test_cispo_keeps_the_gradient_of_capped_tokens():
    batch = batch_of([[math.log(2), math.log(7)]])
    assert value_and_slope(-losses.cispo_loss(batch, LossConfig()), batch)[1] == pytest.approx([2, 5])


@pytest.mark.parametrize(
    ("estimator", "value", "slope"), [("k2", 0.125, 0.5), ("k3", 0.10653, 0.39347), ("ratio_k3", 0.10653, 0.5)]
)
def test_kl(estimator, value, slope):
    batch = batch_of([[0.5]])
    batch = LossInput(batch.logprobs, batch.logprobs.detach(), batch.ref_logprobs, batch.advantages, batch.mask)
    found = value_and_slope(losses.kl_penalty(batch, LossConfig(kl_estimator=estimator)), batch)
    assert found == (pytest.approx([value], abs=1e-5), pytest.approx([slope], abs=1e-5))


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 0.31326), ({"label_smoothing": 0.25}, 0.75 * 0.31326 + 0.25 * 1.31326), ({"dpo_loss": "ipo"}, 0)],
)
def test_preference(options, expected):
    batch = batch_of([[1.0, 0.5], [-0.25, -0.25]], [1, -1])
    assert losses.dpo_loss(batch, LossConfig(dpo_beta=0.5, **options)).item() == pytest.approx(expected, abs=1e-5)
    assert batch.metrics["train/reward_margin"].item() == 1


def test_a_very_wrong_pair_has_a_finite_loss():
    batch = batch_of([[-2000.0], [0.0]], [1, -1])
    assert value_and_slope(losses.dpo_loss(batch, LossConfig(dpo_beta=1)), batch) == ([2000], [-1, 1])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 1, 1, 1]),
        ({"warmup_ratio": 0.5}, [0.5, 1, 1, 1]),
        ({"warmup_ratio": 1, "schedule": "cosine"}, [0.25, 0.5, 0.75, 1]),
        ({"schedule": "cosine"}, [1, 0.85355, 0.5, 0.14645]),
        ({"warmup_ratio": 0.5, "schedule": "cosine"}, [0.5, 1, 1, 0.5]),
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "linear", "min_lr_ratio": 0.2}, [1, 0.8, 0.6, 0.4]),
        ({"warmup_ratio": 0.5, "schedule": "cosine", "min_lr_ratio": 0.2}, [0.5, 1, 1, 0.6]),
    ],
)
def test_learning_rate(options, expected):
    rates = [learning_rate(OptimConfig(lr=1, **options), step / 4, (step + 1) / 4) for step in range(4)]
    assert rates == pytest.approx(expected, abs=1e-5)


def test_the_kl_weight_moves_toward_its_target():
    loss = LossConfig(kl_coeff=1, kl_target=0.1)
    assert [adapt_kl_coeff(loss, 2, kl) for kl in (0, 0.1, 0.11, 9)] == pytest.approx([1.8, 2, 2.1, 2.2])
    assert adapt_kl_coeff(LossConfig(kl_coeff=1), 1, 9) == 1


@pytest.mark.parametrize("options", [{"kl_target": 0.1}, {"dpo_loss": "ipo", "label_smoothing": 0.1}])
def test_options_that_would_do_nothing_are_refused(options):
    with pytest.raises(ValueError, match=r"loss\.\w+ (needs|works only)"):
        LossConfig(**options)
