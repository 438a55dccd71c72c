"""Other architectures keep the gap small across an update and a sync. Llama is in test_engines.py."""

import pytest

from tests.integration.stack import largest_gap, plain_model, running_stack
from tests.tiny import save_tiny_model

pytestmark = pytest.mark.slow


def assert_follows_the_learner(model, folder, overrides=None):
    with running_stack(model, overrides) as stack:
        before = stack.sample()
        assert stack.train(before)["policy/logprob_gap"] < 1e-3
        assert stack.sync() < 1e-3
        after = stack.sample()
        assert stack.train(after, lr=0.0)["policy/logprob_gap"] < 1e-3
        trained = plain_model(stack.export(folder))
    assert largest_gap(trained, after) < 1e-3
    assert largest_gap(trained, before) > 0.05


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gemma2", "gpt2", "qwen3_moe"])
def test_family(family, tmp_path):
    assert_follows_the_learner(save_tiny_model(tmp_path / "model", family), tmp_path / "trained")


@pytest.mark.parametrize("family", ["qwen3_next", "granitemoehybrid", "falcon_h1", "lfm2"])
def test_hybrid(family, tmp_path):
    assert_follows_the_learner(save_tiny_model(tmp_path / "model", family), tmp_path / "trained")


def test_a_tensor_parallel_engine(tmp_path):
    model = save_tiny_model(tmp_path / "model", num_key_value_heads=2)
    assert_follows_the_learner(model, tmp_path / "trained", {"rollout.tensor_parallel": 2, "learner.backend": "fsdp"})
