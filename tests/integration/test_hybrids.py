"""Packed models with convolutions, linear attention and state-space layers, against the float64 reference."""

from unittest.mock import patch

import numpy as np
import pytest

from rayrl.device import CPU
from rayrl.learners.forward import recurrence
from tests.integration.learner_cases import OFF_POLICY, check_gradient, long_groups, train_step
from tests.integration.test_gradients import BACKENDS
from tests.tiny import save_tiny_model

PACKED = ["qwen3_5_text", "qwen3_next", "olmo_hybrid", "kimi_linear", "lfm2"]
PACKED += ["granitemoehybrid", "bamba", "falcon_h1", "nemotron_h"]


@pytest.mark.parametrize("family", [*PACKED, "jamba"])
def test_families(rank_pool, tmp_path, family):
    [outcome], _ = check_gradient(rank_pool(1, CPU), save_tiny_model(tmp_path, family), "dapo", {})
    assert bool(outcome.notices) == (family not in PACKED)


@pytest.mark.parametrize("family", ["qwen3_5_text", "granitemoehybrid"])
def test_long_tailed_lengths_cost_no_padding(rank_pool, tmp_path, family):
    lengths = np.random.default_rng(0).lognormal(3, 1.2, 12).astype(int) + 1
    assert lengths.max() > recurrence.CHUNK
    groups, folder = long_groups(lengths, prompt_length=70), save_tiny_model(tmp_path, family)
    [outcome], _ = check_gradient(rank_pool(1, CPU), folder, "sft", {}, groups=groups)
    rows = [group["prompt"] + group["completions"][0]["tokens"] for group in groups]
    distinct = {tuple(row[:end]) for row in rows for end in range(1, len(row))}
    assert outcome.metrics["train/tokens_computed"] == len(distinct) < sum(map(len, rows)) * 0.6


@pytest.mark.parametrize(
    ("family", "num_ranks", "options"),
    [
        ("qwen3_5_text", 2, {**BACKENDS["zero3"], "learner.sequence_parallel": 2}),
        ("qwen3_5_text", 4, {**BACKENDS["fsdp"], "learner.sequence_parallel": 4}),  # more ranks than heads
        ("granitemoehybrid", 4, {**BACKENDS["zero2"], "learner.sequence_parallel": 4}),
        ("granitemoehybrid", 2, {**BACKENDS["fsdp"], **OFF_POLICY, "lora.rank": 4, "lora.alpha": 12}),
    ],
)
def test_sharded_with_checkpointing(rank_pool, tmp_path, family, num_ranks, options):
    options = {"learner.gradient_checkpointing": True, "learner.micro_batch_tokens": 30, **options}
    outcomes, _ = check_gradient(rank_pool(num_ranks, CPU), save_tiny_model(tmp_path, family), "dapo", options)
    assert not outcomes[0].notices


def _with_a_layer_left_out(config, groups, rates):
    with patch.object(recurrence, "_enter", lambda *_: None):
        return train_step(config, groups, rates)


def test_a_layer_that_misses_the_tree_is_noticed_even_within_bfloat16s_noise(rank_pool, tmp_path):
    folder, options = save_tiny_model(tmp_path, "qwen3_5_text", initializer_range=0.01), {"model.dtype": "bfloat16"}
    for step, packs in ((train_step, True), (_with_a_layer_left_out, False)):
        [outcome], _ = check_gradient(rank_pool(1, CPU), folder, "dapo", options, tolerance=0.05, step=step)
        assert bool(outcome.notices) != packs
