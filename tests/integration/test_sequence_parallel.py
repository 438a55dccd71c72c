"""Ranks that share each sequence, against the float64 reference."""

import pytest

from rayrl.device import CPU
from rayrl.learners.forward.attention import DEEP
from tests import reference
from tests.integration.learner_cases import (
    OFF_POLICY,
    check_gradient,
    completion,
    long_groups,
    make_config,
    random_groups,
    train_step,
)
from tests.integration.test_gradients import BACKENDS, _train_and_evaluate
from tests.tiny import FAMILIES, SHAPE, save_tiny_model


def sharing(width, backend, **options):
    return {"learner.sequence_parallel": width, "learner.micro_batch_tokens": 15, **BACKENDS[backend], **options}


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """Its first layer has a window of 8 tokens. 8 heads share 2 keys, so 4 ranks have fewer than one each."""
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 16}
    return save_tiny_model(tmp_path_factory.mktemp("windowed"), "gemma2", **heads)


@pytest.mark.parametrize(
    ("num_ranks", "width", "backend"),
    [
        pytest.param(*mesh, backend, marks=() if backend == quick else pytest.mark.slow)
        for mesh, quick in {(2, 2): "zero3", (4, 2): "fsdp", (4, 4): "zero2"}.items()
        for backend in ("zero2", "zero3", "fsdp")
    ],
)
def test_alone_and_with_data_ranks(rank_pool, windowed, num_ranks, width, backend):
    options = sharing(width, backend, **OFF_POLICY) | {"loss.kl_coeff": 0.5, "loss.entropy_coeff": 0.1}
    outcomes, counts = check_gradient(rank_pool(num_ranks, CPU), windowed, "dapo", options, nudge=0.1, chunk_rows=7)
    assert counts["low"] and counts["high"] and not outcomes[0].notices


@pytest.mark.parametrize(
    ("num_ranks", "algo", "heads", "options"),
    [
        (4, "gspo", (6, 2), sharing(4, "zero0", **OFF_POLICY)),  # heads that do not divide; a ratio over whole answers
        (2, "dpo", (6, 3), sharing(2, "fsdp") | {"learner.gradient_checkpointing": True}),
        (4, "grpo", (2, 1), sharing(2, "zero0")),  # in which the two pairs of ranks need not keep pace
        (3, "sft", (2, 1), sharing(3, "zero3", **OFF_POLICY) | {"lora.rank": 4, "lora.alpha": 12}),
    ],
)
def test_odd_heads_and_other_losses(rank_pool, tmp_path, num_ranks, algo, heads, options):
    folder = save_tiny_model(tmp_path, num_attention_heads=heads[0], num_key_value_heads=heads[1], hidden_size=96)
    outcomes, _ = check_gradient(rank_pool(num_ranks, CPU), folder, algo, options, nudge=0.1)
    assert not outcomes[0].notices


def test_a_deep_tree_whose_first_slice_has_no_target(rank_pool, tiny_llama):
    groups = long_groups([70, 3, 41, 9], prompt_length=DEEP)
    options = sharing(2, "zero3") | {"learner.micro_batch_tokens": 1000}
    check_gradient(rank_pool(2, CPU), tiny_llama, "sft", options, groups=groups)


def test_fewer_tokens_than_ranks(rank_pool, tiny_llama):
    groups = [{"prompt": [1], "completions": [completion([8], 1)]}]
    check_gradient(rank_pool(4, CPU), tiny_llama, "sft", sharing(4, "fsdp"), groups=groups)


def test_a_critic_and_every_metric_are_those_of_one_rank(rank_pool, tiny_llama, tiny_scorer):
    groups, options = random_groups(tiny_llama, "ppo", {}), {"critic.name": tiny_scorer, "loss.gae_lambda": 0.5}
    [alone] = rank_pool(1, CPU).run(train_step, make_config(tiny_llama, "ppo", options), groups)
    options |= sharing(2, "zero2") | {"learner.micro_batch_tokens": 2048}
    shared = rank_pool(2, CPU).run(train_step, make_config(tiny_llama, "ppo", options), groups)[0]
    assert shared.metrics == pytest.approx(alone.metrics, rel=1e-4, abs=1e-6)
    for found, expected in ((shared, alone), (shared.critic, alone.critic)):
        assert reference.relative_error(found.gradient, reference.as_tensors(expected.gradient)) < 1e-5


def test_evaluation_counts_each_row_once(rank_pool, tiny_llama):
    groups = random_groups(tiny_llama, "dpo", {})
    alone, shared = (
        rank_pool(size, CPU).run(_train_and_evaluate, make_config(tiny_llama, "dpo", options), groups)[0][0]
        for size, options in ((1, {}), (4, sharing(2, "fsdp")))
    )
    assert shared == pytest.approx(alone, abs=1e-5)


def test_a_model_that_cannot_be_packed_keeps_whole_sequences(rank_pool, tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "bloom", SHAPE)
    outcomes, _ = check_gradient(rank_pool(2, CPU), save_tiny_model(tmp_path, "bloom"), "dapo", sharing(2, "zero2"))
    assert "sequence_parallel needs packing" in outcomes[0].notices[-1]
