"""An option that the run would pass over is refused, and no other."""

import json

import pytest

from rayrl.algorithms import ALGORITHMS
from rayrl.config import Config, load_config
from rayrl.config.loading import recipes
from rayrl.config.objective import objective_of
from rayrl.errors import UserError
from rayrl.prepare.deepspeed_file import check_deepspeed_file
from rayrl.prepare.idle_options import check_idle_options, idle_options
from rayrl.rewards import prepare_rewards


def idle(config, **own):
    rewards = prepare_rewards(config.reward) if ALGORITHMS[config.algo].online else None
    return list(idle_options(config, objective_of(config, **own), rewards))


@pytest.mark.parametrize(
    ("key", "value", "unread", "read"),
    [
        ("teacher.name", "t", {}, {"loss.distill_coeff": 0.5}),
        ("teacher.num_actors", 1, {}, {"algo": "distill"}),
        ("teacher.tensor_parallel", 2, {"algo": "distill"}, {"algo": "distill", "teacher.num_actors": 1}),
        (
            "loss.kl_estimator",
            "k2",
            {"algo": "ppo", "loss.kl_coeff": 1, "loss.kl_in_reward": True},
            {"loss.kl_coeff": 1},
        ),
        ("reward.judge_model", "m", {"reward.judge": "operator:add"}, {"reward.judge": "model"}),
        ("critic.name", "c", {"algo": "grpo"}, {"algo": "ppo"}),
        ("loss.kl_coeff", 0.1, {"algo": "dpo"}, {"algo": "dppo"}),
        ("loss.kl_coeff", 0.1, {"algo": "online_dpo"}, {}),
        ("loss.entropy_coeff", 0.1, {"algo": "sft"}, {}),
        ("loss.dpo_beta", 0.3, {}, {"algo": "online_dpo"}),
        ("loss.clip_high", 0.5, {"algo": "cispo"}, {"algo": "gspo"}),
        ("loss.gamma", 0.9, {"algo": "rloo"}, {"algo": "ppo"}),
        ("loss.normalizer", "sequences", {"algo": "dpo"}, {"algo": "sft"}),
        ("loss.kl_in_reward", True, {"algo": "ppo"}, {"algo": "ppo", "loss.kl_coeff": 0}),
        ("loss.kl_in_reward", True, {"algo": "grpo", "loss.kl_coeff": 1}, {"algo": "ppo", "loss.kl_coeff": 1}),
        ("loss.distill_coeff", 1, {"algo": "dpo"}, {}),
        ("loss.importance_band", [0.5, 5], {"algo": "dppo"}, {}),
        ("data.max_tokens", 300, {}, {"algo": "sft"}),
        ("lora.alpha", 8, {}, {"lora.rank": 0}),
        ("optim.min_lr_ratio", 0.1, {}, {"optim.schedule": "cosine"}),
        ("optim.eps", 1e-6, {"optim.name": "sgd"}, {}),
        ("reward.model", "m", {}, {"reward.functions": "reward_model"}),
        ("reward.url", "http://localhost/", {}, {"reward.functions": "http"}),
        ("reward.judge_model", "m", {}, {"reward.judge": "model"}),
        ("reward.judge", "model", {"algo": "dpo"}, {"algo": "online_dpo", "reward.judge_model": "m"}),
    ],
)
def test_an_option_is_idle_only_where_nothing_reads_it(key, value, unread, read):
    assert idle(load_config(None, {key: value} | unread)) == [key]
    assert idle(load_config(None, {key: value} | read)) == []


def test_the_refusal_names_the_option_and_its_remedy():
    config = load_config(None, {"algo": "sft", "critic.name": "c"})
    with pytest.raises(UserError, match=r"`critic\.name` has no effect without --algo ppo"):
        check_idle_options(config, objective_of(config), None)


def test_a_loss_of_ones_own_may_read_any_option_of_the_losses():
    assert idle(load_config(None, {"loss.dpo_beta": 0.3}), loss=lambda batch, config: batch.logprobs) == []


def test_functions_from_python_may_replace_the_configs():
    config = load_config(None, {"reward.functions": "regex_format", "reward.format_pattern": "a"})
    assert idle_options(config, None, prepare_rewards(config.reward, ["exact_match"])) == {}


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_recipes_and_stored_configs_pass_under_every_algorithm(algo):
    for recipe in recipes():
        config = load_config(recipe, {"algo": algo})
        assert idle(config) == idle(Config.model_validate(config.model_dump())) == [], recipe


@pytest.mark.parametrize(
    ("options", "lr"),
    [
        ({}, 1e-6),
        ({"lora.rank": "8"}, 1e-5),
        ({"algo": "sft"}, 2e-5),
        ({"algo": "sft", "lora.rank": 8, "optim.weight_decay": 0.1}, 2e-4),
        ({"algo": "dpo"}, 1e-6),
        ({"algo": "reward_model"}, 1e-5),
        ({"algo": "distill", "lora.rank": 8}, 1e-4),
        ({"algo": "sft", "lora.rank": 8, "optim.lr": 1e-6}, 1e-6),
    ],
)
def test_the_learning_rate_follows_the_algorithm_and_lora(options, lr):
    config = load_config(None, options)
    assert (config.optim.lr, config.is_given("optim.lr")) == (lr, "optim.lr" in options)


def check_file(folder, settings, options):
    (folder / "ds.json").write_text(json.dumps(settings))
    check_deepspeed_file(load_config(None, {"algo": "sft", "learner.deepspeed_config": folder / "ds.json"} | options))


@pytest.mark.parametrize(
    ("settings", "key", "agreeing"),
    [
        ({"gradient_clipping": 0.3}, "gradient_clipping", {"optim.max_grad_norm": 0.3}),
        ({"optimizer": {"type": "SGD"}}, "optimizer.type", {"optim.name": "sgd"}),
        ({"optimizer": {"type": "Lamb"}}, "optimizer.type", None),
        ({"optimizer": {"type": "Adam", "params": {"lr": 3e-4, "torch_adam": True}}}, "params.lr", {"optim.lr": 3e-4}),
        ({"optimizer": {"params": {"betas": [0.9, 0.95]}}}, "params.betas", {"optim.betas": [0.9, 0.95]}),
        ({"optimizer": {"params": {"amsgrad": True}}}, "params.amsgrad", None),
        ({"scheduler": {"type": "WarmupDecayLR"}}, "scheduler.type", {"optim.schedule": "linear"}),
        (
            {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 10}}},
            "warmup_num_steps",
            {"optim.warmup_ratio": 0.1, "max_steps": 100},
        ),
        ({"train_batch_size": 128}, "train_batch_size", {"sampling.prompts_per_step": 128}),
        (
            {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4},
            "gradient_accumulation_steps",
            {"learner.num_actors": 2},
        ),
        ({"fp16": {"enabled": True}}, "fp16.enabled", None),
        ({"bf16": {"enabled": False}}, "bf16.enabled", {"model.dtype": "float32"}),
    ],
)
def test_a_deepspeed_file_must_agree_with_the_options(tmp_path, settings, key, agreeing):
    with pytest.raises(UserError, match=f"{key} to "):
        check_file(tmp_path, settings, {})
    if agreeing:
        check_file(tmp_path, settings, agreeing)


def test_a_deepspeed_file_that_leaves_all_to_auto_passes(tmp_path):
    settings = {
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto"}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}},
        "bf16": {"enabled": True},
        "gradient_clipping": 1,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
    }
    check_file(tmp_path, settings, {})
    with pytest.raises(UserError, match=r"bf16\.enabled"):
        check_file(tmp_path, settings, {"model.dtype": "float32"})
