"""Weight transfer into vLLM: over IPC into an engine that has slept, and over NCCL between GPUs."""

import pytest

from tests.integration.stack import largest_gap, plain_model, running_stack
from tests.integration.warm import runs, test_images
from tests.tiny import save_tiny_model

LAYOUTS = {
    "colocated": (1, {"cluster.colocate": True}),
    "colocated, LoRA": (1, {"cluster.colocate": True, "lora.rank": 8}),
    "colocated, QLoRA": (1, {"cluster.colocate": True, "lora.rank": 8, "lora.quantize": True}),
    "colocated, transformers": (1, {"cluster.colocate": True, "rollout.engine": "transformers"}),
    "colocated, sharded": (
        2,
        {"cluster.colocate": True, "rollout.tensor_parallel": 2, "learner.num_actors": 2, "learner.zero_stage": 3},
    ),
    "NCCL": (2, {}),
    "NCCL, two engines": (4, {"rollout.num_actors": 2, "learner.num_actors": 2, "learner.backend": "fsdp"}),
    "NCCL, tensor parallel": (3, {"rollout.tensor_parallel": 2}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_engines_follow_the_learner(layout, num_gpus, tmp_path):
    needed, options = LAYOUTS[layout]
    if num_gpus < needed:
        pytest.skip(f"needs {needed} GPUs")
    model = save_tiny_model(tmp_path / "model", num_key_value_heads=2)
    defaults = {"model.dtype": "bfloat16", "rollout.num_actors": 1, "learner.num_actors": 1, "cluster.colocate": False}
    with running_stack(model, defaults | options) as stack:
        first = stack.sample()
        for _ in range(3):
            groups = [stack.sample(engine) for engine in range(stack.config.rollout.num_actors)]
            stack.run(stack.cluster.engines.sleep())
            assert stack.train(*groups)["policy/logprob_gap"] < 0.05
            assert stack.sync() < 0.05
        last, trained = stack.sample(), plain_model(stack.export(tmp_path / "trained"))
    assert largest_gap(trained, last) < largest_gap(trained, first) / 3


@pytest.mark.parametrize("family", ["idefics3", pytest.param("qwen3_vl", marks=test_images.needs_torchvision)])
def test_engine_and_learner_see_the_same_images(tiny_vlm, tmp_path, family):
    runs.train(tiny_vlm(family), tmp_path, test_images.VLLM | {"model.dtype": "bfloat16"}, dataset=test_images.ROWS)
    assert max(step["policy/logprob_gap"] for step in test_images.steps_of(tmp_path)) < 0.05
