import logging
import shlex

import pytest

from rayrl.cli.arguments import parse_arguments
from rayrl.cluster.placement import Resources, place_actors
from rayrl.config import load_config
from rayrl.prepare.memory import GIB, ModelSize, describe_memory, engine_memory, learner_memory, measure_model
from tests.tiny import tiny_model

SEVEN_B = ModelSize(7_500_000_000, 1_000_000_000, 2_500_000, 28, 3584, 18944, 512, 152_000)


def placed(num_gpus, **settings):
    config = load_config(None, settings)
    return config, SEVEN_B, place_actors(config, Resources((64,), (num_gpus,)))


def test_the_size_is_that_of_the_real_model(tiny_llama):
    size = measure_model(load_config(None, {"model.name": tiny_llama}))
    per_rank = 2 * (2 * (128 + 128) + 2 * (128 + 64) + 3 * (128 + 128))  # layers x (q and o, k and v, the MLP)
    assert size == ModelSize(tiny_model().num_parameters(), 320 * 128, per_rank, 2, 128, 128, 64, 320)


@pytest.mark.parametrize(
    ("learner", "bytes_per_parameter"),
    [
        ({"zero_stage": 0}, 2 + 4 + 12),
        ({"zero_stage": 1}, 2 + 4 + 12 / 4),
        ({"zero_stage": 2}, 2 + 16 / 4),
        ({"zero_stage": 3}, 18 / 4),
        ({"backend": "fsdp"}, 18 / 4),
        ({"zero_stage": 2, "offload_optimizer": True}, 2),
    ],
)
def test_state_on_four_ranks(learner, bytes_per_parameter):
    parts = learner_memory(*placed(8, learner=learner))
    state = parts["weights"] + parts["reference"] + parts["gradients"] + parts["optimizer"]
    assert state == pytest.approx(7.5e9 * bytes_per_parameter)


def test_a_reference_costs_a_copy_unless_there_is_an_adapter():
    assert learner_memory(*placed(8, algo="dpo"))["reference"] == 15e9
    parts = learner_memory(*placed(1, algo="dpo", lora={"rank": 16, "quantize": True}))
    assert (parts["reference"], parts["optimizer"]) == (0, 12 * 40e6)
    assert parts["weights"] == pytest.approx(2e9 + 6.5e9 * 0.52)


def test_an_engine_is_split_over_its_gpus():
    parts = engine_memory(*placed(8, rollout={"tensor_parallel": 2}))
    assert (parts["weights"], parts["cache for one sequence"]) == (7.5e9, 1024 * 28 * 512 * 2)


@pytest.mark.parametrize(("num_gpus", "gib"), [(8, 80), (8, 24), (1, 80)])
def test_the_advice_makes_it_fit(caplog, num_gpus, gib):
    caplog.set_level(logging.WARNING)
    assert "should fit" not in "".join(describe_memory(*placed(num_gpus), gib * GIB))
    flags = shlex.split(caplog.messages[0].partition("It should fit with: ")[2])
    lines = describe_memory(*placed(num_gpus, **parse_arguments(flags).overrides), gib * GIB)
    assert list(lines)[-1] == f"  That should fit in {gib} GiB."


def test_what_cannot_fit(caplog):
    list(describe_memory(*placed(2), 8 * GIB))
    assert "more GPUs" in caplog.messages[0]
    assert "rollout.tensor_parallel" in caplog.messages[1]


# The shapes in the models' config.json files.
QWEN_1_5B = ModelSize(1_543_714_304, 233_373_696, 1_154_048, 28, 1536, 8960, 256, 151_936)
QWEN_32B = ModelSize(32_763_876_352, 1_557_135_360, 8_388_608, 64, 5120, 27648, 1024, 152_064)


@pytest.mark.parametrize(
    ("recipe", "size", "nodes", "gib"),
    [("one_gpu", QWEN_1_5B, (1,), 22), ("dapo_32b", QWEN_32B, (8,) * 4, 79), ("dapo_32b", QWEN_32B, (8,) * 16, 79)],
)
def test_recipes_fit_the_gpus_that_they_name(recipe, size, nodes, gib):
    config = load_config(recipe)
    placement = place_actors(config, Resources((64,) * len(nodes), nodes))
    assert list(describe_memory(config, size, placement, gib * GIB))[-1] == f"  That should fit in {gib} GiB."


def test_a_sequence_that_is_too_long_for_one_gpu_is_shared(caplog):
    learner = {"zero_stage": 3, "gradient_checkpointing": True}
    arguments = placed(16, learner=learner, sampling={"max_new_tokens": 128_000})
    list(describe_memory(*arguments, 80 * GIB))
    assert "It should fit with: --learner.sequence_parallel 2\n" in caplog.text
