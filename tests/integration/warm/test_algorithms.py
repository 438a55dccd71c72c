"""SFT, DPO and the online algorithms from Base-RL's flags, each starting from the one before; and Online DPO."""

import json

import pytest
import torch

import rayrl
from rayrl.cli.main import main
from tests.integration.commands import largest_logprob_gap, read_jsonl, write_task
from tests.integration.stack import plain_model
from tests.integration.warm import runs

QUESTIONS = ["一加一等于几？", "中国的首都是哪里？", "三乘四是多少？", "水的化学式是什么？"]
SHAPES = {
    "sft": lambda question: {"prompt": question, "response": "因为如此。final_answer: 二"},
    "dpo": lambda question: {"prompt": question, "chosen": "final_answer: 二", "rejected": "不知道"},
    "grpo": lambda question: {"prompt": question, "ref_answer": "二"},
    "dapo": lambda question: {"prompt": question, "ref_answer": "二"},
}
ONLINE = ["--max_steps", "2", "--max_prompt_len", "64", "--max_new_tokens", "48", "--learning_rate", "1e-3"]
FLAGS = {
    "sft": ["--sft_num_train_epochs", "2", "--sft_learning_rate", "1e-2", "--sft_per_device_train_batch_size", "2"],
    "dpo": ["--max_steps", "3", "--dpo_beta", "0.1", "--learning_rate", "1e-3", "--per_device_train_batch_size", "2"],
    "grpo": [*ONLINE, "--num_generations", "4", "--per_device_train_batch_size", "4", "--kl_coeff", "0.02"],
    "dapo": [*ONLINE, "--dapo_k_min", "4", "--dapo_k_max", "6", "--dapo_sched_interval", "1", "--use_vllm"],
}


@pytest.mark.parametrize(
    "lora", [[], *(pytest.param([flag], marks=pytest.mark.slow, id=flag) for flag in ("--no_qlora", "--no_lora"))]
)
def test_each_runs_from_the_final_folder_of_the_one_before(lora, tiny_llama, tmp_path):
    model, last = tiny_llama, plain_model(tiny_llama)
    # A random model never meets Base-RL's rule, so a second reward tells its completions apart.
    rewards = ["--reward.functions", "base_rl", f"{write_task(tmp_path, model) / 'my_reward.py'}:reward"]
    for algo, shape in SHAPES.items():
        data, run = tmp_path / f"{algo}.jsonl", tmp_path / algo
        data.write_text("\n".join(json.dumps(shape(question), ensure_ascii=False) for question in QUESTIONS))
        paths = ["--model_name", model, "--dataset_path", data, "--output_dir", run, "--data.eval_path", data]
        options = ["--config", "base_rl", "--algo", algo, "--model.dtype", "float32", "--cluster.threads", 1]
        others = ["--rollout.engine", "transformers", "--eval.before", "false"] if algo == "grpo" else []
        assert main(["train", *map(str, [*options, *paths, *FLAGS[algo], *lora, *others, *rewards])]) == 0

        first, *steps = read_jsonl(run / "metrics.jsonl")
        if algo == "sft":
            assert len(steps) == 4 and steps[-1]["eval/loss"] < first["eval/loss"]
        elif algo == "dpo":  # the reference is the SFT model, not its base
            assert first["eval/loss"] == pytest.approx(0.6931, abs=1e-4) and steps[-1]["eval/accuracy"] == 1
        else:
            assert len(steps) == 2 and largest_logprob_gap(steps) < 1e-3
            assert ["eval/accuracy" in row for row in (first, *steps)] == [algo != "grpo", False, True]
        assert (run / "logs" / "rollout-0.log").exists() == (algo in ("grpo", "dapo"))
        model, ids = run / "final", torch.arange(10, 30)[None]
        trained = plain_model(model)
        assert not torch.allclose(trained(ids).logits, last(ids).logits, atol=1e-5)
        last = trained


def test_online_dpo_with_a_judge_a_coarser_engine_and_a_callback(tiny_llama, tmp_path):
    def earlier_in_the_alphabet(prompts, pairs):
        return [int(second < first) for first, second in pairs]

    options = {
        "algo": "online_dpo",
        "output_dir": str(tmp_path / "run"),
        "max_steps": 50,
        "model": {"name": tiny_llama, "dtype": "float32"},
        "rollout": {"dtype": "bfloat16", "engine": "transformers"},
        "sampling": {"prompts_per_step": 4, "max_new_tokens": 6, "max_staleness": 0},
        "cluster.threads": 1,
    }
    result = rayrl.train(
        rayrl.load_config(None, options),
        dataset=[{"prompt": f"Say {number}."} for number in range(20)],
        judge=earlier_in_the_alphabet,
        callbacks=[lambda step, metrics: step == 2],
    )
    first, second = read_jsonl(tmp_path / "run" / "metrics.jsonl")[1:]
    assert first["train/loss"] == pytest.approx(0.6931, abs=1e-4) and second["train/loss"] != first["train/loss"]
    assert 1e-4 < result.metrics["policy/logprob_gap"] < 0.1
    assert not result.stopped and (result.final_dir / "model.safetensors").exists()


def test_two_learners_that_share_each_sequence_end_where_one_does(tiny_llama, tmp_path):
    result = runs.train(tiny_llama, tmp_path, {"algo": "dapo", "learner.sequence_parallel": 2})
    runs.assert_as_if_unbroken(result, tiny_llama, "dapo")
    assert len(list(tmp_path.glob("logs/learner-*"))) == 2
