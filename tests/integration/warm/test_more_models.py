"""Whole runs with a teacher, a critic or a reward model."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import rayrl
from rayrl.cli.main import main
from rayrl.cluster.teachers import TeacherWorkerGroup
from rayrl.runs.jsonl import read_rows
from tests.integration.episodes import ROWS
from tests.integration.warm import runs
from tests.tiny import save_tiny_model, save_tiny_scorer, tiny_tokenizer
from tests.tiny_agent import REWRITES, save_tiny_agent

PROMPTS = [{"prompt": f"What is {row}?"} for row in range(20)]


def difference(got, want):
    assert got.keys() == want.keys()
    return max((got[name].float() - want[name].float()).abs().max() for name in want)


class Doors:
    def reset(self, wanted):
        self.wanted, self.turns = wanted, 0

    def step(self, action):
        self.turns += 1
        return "Again", float(f'"{self.wanted}"' in action), self.turns == 3


@pytest.mark.parametrize("engine", ["transformers", pytest.param("vllm", marks=pytest.mark.slow)])
def test_a_teacher_on_its_own_engine_teaches_as_one_beside_the_learner(tiny_agent, tmp_path, engine):
    """On episodes whose history is rewritten."""
    teacher = save_tiny_agent(tmp_path / "teacher", {})
    options = {"algo": "distill", "teacher.name": teacher, "max_steps": 1, "optim.lr": 0.01, "rollout.engine": engine}
    options |= {"data.chat_template": REWRITES, "sampling.group_size": 1, "agent.max_tokens": 100}
    beside, apart = (
        runs.train(
            tiny_agent,
            tmp_path / str(count),
            options | {"teacher.num_actors": count},
            dataset=ROWS,
            rewards=None,
            environment=Doors,
        )
        for count in (0, 1)
    )
    assert beside.metrics["policy/teacher_kl"] == pytest.approx(apart.metrics["policy/teacher_kl"], abs=1e-4)
    assert (
        beside.metrics["policy/teacher_kl"] > 1 and difference(runs.weights_of(beside), runs.weights_of(apart)) < 1e-5
    )
    assert (tmp_path / "1" / "logs" / "teacher-0.log").exists()


@pytest.mark.slow
def test_a_teacher_whose_engine_dies_is_replaced(tiny_llama, tiny_teacher, tmp_path, monkeypatch, capsys):
    teach, broken = TeacherWorkerGroup.teach, []

    async def after_a_fault(fleet, group):
        if not broken:
            broken.append(fleet._actors[0].handle.__ray_call__.remote(lambda actor: delattr(actor._engine, "_model")))
            await broken[0]
        return await teach(fleet, group)

    monkeypatch.setattr(TeacherWorkerGroup, "teach", after_a_fault)
    options = {"algo": "distill", "teacher.name": tiny_teacher, "teacher.num_actors": 1}
    result = runs.train(tiny_llama, tmp_path, options, dataset=PROMPTS, rewards=None)
    assert result.metrics["step"] == 3 and "Restarting teacher-0" in capsys.readouterr().err


def test_distillation_needs_no_reward_and_drops_only_what_a_filter_does(tiny_llama, tiny_teacher, tmp_path, caplog):
    options = {"algo": "distill", "teacher.name": tiny_teacher, "sampling.mode": "oversample", "max_steps": 5}
    result = runs.train(
        tiny_llama,
        tmp_path,
        options,
        dataset=PROMPTS,
        eval_dataset=PROMPTS[:2],
        rewards=None,
        filter=lambda group: group.prompt.id != 7,
    )
    assert [row["prompt_id"] for row in read_rows(tmp_path / "groups.jsonl") if row["fate"] != "trained"] == [7]
    assert "eval/accuracy" not in result.metrics and result.metrics["eval/mean_length"] > 0
    assert result.metrics["train/grad_norm"] > 0 and "reward/mean" not in result.metrics
    assert {row["name"] for row in read_rows(tmp_path / "advice.jsonl")} <= {
        "cut_off"
    } and "No reward" not in caplog.text
    assert "KL to the teacher" in (tmp_path / "report.html").read_text()


def test_a_broken_ppo_run_on_single_episodes_resumes_to_the_same_two_models(tiny_agent, tmp_path):
    def fail(step, metrics):
        if step == 3:
            raise rayrl.RunError("broken off")

    options = {"algo": "ppo", "max_steps": 4, "sampling.group_size": 1, "checkpoint.every": 2, "critic.warmup_steps": 1}
    options |= {"optim.name": "adamw", "optim.lr": 1e-4, "loss.gae_lambda": 0.9, "learner.updates_per_step": 2}
    given = {"dataset": ROWS, "rewards": None, "environment": Doors}
    runs.train(tiny_agent, tmp_path / "whole", options, **given)
    with pytest.raises(rayrl.RunError, match="broken off"):
        runs.train(tiny_agent, tmp_path / "broken", options, callbacks=[fail], **given)
    shutil.rmtree(tmp_path / "broken" / "checkpoints" / "step-3")  # a kill would not have saved it
    result = runs.train(tiny_agent, tmp_path / "broken", options, **given)
    for model in (".", "critic"):
        files = (
            tmp_path / run / "checkpoints/step-4/learner" / model / "learner-00000.safetensors"
            for run in ("whole", "broken")
        )
        got, want = (
            {name: value for name, value in load_file(file).items() if "random/" not in name} for file in files
        )
        assert difference(got, want) < 1e-6 and ("weight/score.weight" in got) == (model == "critic")
    assert result.metrics["critic/grad_norm"] > 0 and result.metrics["agent/turns"] == 3


def test_sft_then_a_reward_model_then_ppo_against_it(tiny_llama, tmp_path):
    pairs = [{"prompt": f"What is {row}?", "chosen": f"It is {row}!", "rejected": "No idea."} for row in range(24)]
    sft = runs.train(
        tiny_llama, tmp_path / "sft", {"algo": "sft", "max_steps": 1, "lora.rank": 2}, dataset=pairs, rewards=None
    )
    options = {"algo": "reward_model", "lora.rank": 2, "optim.name": "adamw", "optim.lr": 0.01, "max_steps": 4}
    ranked = runs.train(
        str(sft.final_dir), tmp_path / "rm", options, dataset=pairs[4:], eval_dataset=pairs[:4], rewards=None
    )
    assert ranked.metrics["eval/accuracy"] == 1 and ranked.metrics["eval/loss"] < ranked.initial_metrics["eval/loss"]

    model = AutoModelForSequenceClassification.from_pretrained(ranked.final_dir)
    tokenizer = AutoTokenizer.from_pretrained(ranked.final_dir)

    @torch.no_grad()
    def scores(prompt, replies):
        chats = [[{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}] for reply in replies]
        return model(**tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")).logits[:, 0]

    margins = [-scores(row["prompt"], [row["chosen"], row["rejected"]]).diff() for row in pairs[:4]]
    assert torch.cat(margins).mean().item() == pytest.approx(ranked.metrics["eval/reward_margin"], abs=1e-4)

    options = {
        "algo": "ppo",
        "max_steps": 1,
        "reward.model": str(ranked.final_dir),
        "critic.name": str(ranked.final_dir),
    }
    result = runs.train(str(sft.final_dir), tmp_path / "ppo", options, dataset=pairs, rewards="reward_model")
    for row in read_rows(tmp_path / "ppo" / "samples.jsonl"):
        expected = scores(row["content"], [each["text"] for each in row["completions"]]).tolist()
        assert [each["score"] for each in row["completions"]] == pytest.approx(expected, abs=1e-4)
    assert result.metrics["train/grad_norm"] > 0 and result.metrics["critic/loss"] > 0


def test_check_refuses_models_that_do_not_fit_and_counts_the_memory_of_those_that_do(
    tiny_llama, tiny_teacher, tmp_path, capfd
):
    other, classifier = save_tiny_model(tmp_path / "other"), save_tiny_scorer(tmp_path / "two", num_labels=2)
    tiny_tokenizer(["new"]).save_pretrained(other)
    command = "check --data.path builtin:arithmetic:test --gpus 4 --algo"
    cases = {
        f"distill --teacher.name {other}": "another tokenizer",
        "distill": "set teacher.name",
        f"distill --teacher.name {classifier}": "teacher.name: ",
        f"ppo --model.name {classifier}": "writes no text",
        "distill --teacher.name nowhere/": "teacher.name: nowhere/ is neither",
        f"distill --teacher.name {tiny_teacher} --teacher.num_actors 1 --sampling.temperature 0.5": "temperature 1",
        f"ppo --critic.name {other}": "critic.name: ",
        f"ppo --critic.name {classifier}": "has 2 outputs",
    }
    for flags, message in cases.items():
        assert main(f"{command} {flags} {'' if 'model.name' in flags else f'--model.name {tiny_llama}'}".split()) == 2
        assert message in capfd.readouterr().err
    flags = f"ppo --loss.distill_coeff 1 --teacher.name {tiny_teacher}"
    flags += " --teacher.num_actors 1 --teacher.tensor_parallel 2 --sampling.max_new_tokens 8"
    assert main(f"{command} {flags} --model.name {tiny_llama}".split()) == 0
    output = capfd.readouterr().out
    assert "1 learner x 1 GPU, 1 teacher x 2 GPUs" in output and "critic 0.0" in output and "teacher's engine" in output
