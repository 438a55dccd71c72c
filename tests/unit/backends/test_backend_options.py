import json

import pytest

from rayrl.config.model import LearnerConfig, LoraConfig
from rayrl.config.schema import check_compatible
from rayrl.device import CPU, GPU
from rayrl.errors import UserError
from rayrl.learners.backends.zero_config import deepspeed_config

QLORA = {"rank": 8, "quantize": True}


@pytest.fixture
def with_file(tmp_path):
    def learner(settings, **options):
        (tmp_path / "ds.json").write_text(settings if isinstance(settings, str) else json.dumps(settings))
        return LearnerConfig(deepspeed_config=str(tmp_path / "ds.json"), **options)

    return learner


@pytest.mark.parametrize(
    ("learner", "lora", "reason"),
    [
        ({}, {"quantize": True}, "lora.rank above 0"),
        ({"zero_stage": 3}, QLORA, "from their scales"),
        ({"backend": "fsdp"}, QLORA, "from their scales"),
        ({"backend": "fsdp", "deepspeed_config": "ds.json"}, {}, "no effect"),
        ({"backend": "fsdp", "offload_optimizer": True}, {}, "only with the parameters"),
        ({"zero_stage": 2, "offload_parameters": True}, {}, "zero_stage 3"),
        ({"zero_stage": 0, "offload_optimizer": True}, {}, "zero_stage 1"),
        ({"deepspeed_config": "absent.json"}, {}, "cannot read absent.json"),
    ],
)
def test_combinations_that_cannot_work_are_refused(learner, lora, reason):
    with pytest.raises(UserError, match=reason):
        check_compatible(LearnerConfig(**learner), LoraConfig(**lora))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ("{", "cannot read"),
        ("[]", "not a DeepSpeed config"),
        ({"bf16": True}, "not a DeepSpeed config"),
        ({"zero_optimization": {"stage": 3}}, "from their scales"),
        ({"zero_optimization": {"stage": 4}}, "stages are 0 to 3"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "offloads to nvme"),
        ({"tensor_parallel": {"autotp_size": 2}}, "tensor_parallel"),
        ({"bf16": {"bf16_master_weights_and_grads": True}}, "bf16_master_weights_and_grads"),
    ],
)
def test_a_deepspeed_file_is_checked_too(with_file, settings, reason):
    with pytest.raises(UserError, match=reason):
        check_compatible(with_file(settings), LoraConfig(**QLORA))


def test_auto_values_follow_the_options(with_file, caplog):
    zero = {"stage": "auto", "reduce_bucket_size": "auto", "offload_optimizer": {"device": "auto"}}
    auto = {"zero_optimization": zero, "bf16": {"enabled": "auto"}, "train_batch_size": "auto"}
    options = {"zero_stage": 1, "offload_optimizer": True}
    resolved = deepspeed_config(with_file(auto, **options), "bfloat16", 0.5, GPU)
    assert resolved == deepspeed_config(LearnerConfig(**options), "bfloat16", 0.5, GPU)
    assert resolved["zero_optimization"]["offload_optimizer"] == {"device": "cpu", "pin_memory": True}
    assert not caplog.records


def test_the_file_wins_except_on_keys_that_change_the_update(with_file):
    settings = {
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 7, "offload_param": {"device": "cpu"}},
        "gradient_accumulation_steps": 8,
        "gradient_clipping": 9,
        "fp16": {"enabled": True},
    }
    resolved = deepspeed_config(with_file(settings), "float32", 0.5, CPU)
    zero = resolved["zero_optimization"]
    assert (zero["stage"], zero["reduce_bucket_size"], zero["offload_param"]["device"]) == (3, 7, "cpu")
    assert (resolved["gradient_accumulation_steps"], resolved["gradient_clipping"]) == (1, 0.5)
    assert not resolved["fp16"]["enabled"]
