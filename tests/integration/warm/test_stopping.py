"""A run that cannot go on stops, and says why."""

import os

import pytest

import rayrl
from rayrl.cli.main import main
from rayrl.cluster.learners import LearnerWorkerGroup
from tests.integration.commands import last_step, read_jsonl, write_task

CONSTANT_AFTER_STEP_2 = """
from pathlib import Path


def reward(completion):
    metrics = Path({metrics!r})
    return 0.0 if metrics.exists() and metrics.read_text().count("\\n") > 2 else len(completion) % 2
"""


@pytest.fixture
def task(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda **sections: write_task(tmp_path, tiny_llama, **sections) / "run"


def test_when_all_groups_have_zero_variance_the_run_saves_and_stops(task, tmp_path, capfd):
    run = task(max_steps=10_000, rollout={"engine": "transformers"}, checkpoint={"every": 0})
    (tmp_path / "constant.py").write_text(CONSTANT_AFTER_STEP_2.format(metrics=str(run / "metrics.jsonl")))
    assert main(["train", "--config", "task.yaml", "--reward.functions", "constant.py:reward"]) == 1
    output = "".join(capfd.readouterr())
    assert "all wrong" in output and "Traceback" not in output
    assert last_step(run) >= 2 and os.listdir(run / "checkpoints") == [f"step-{last_step(run)}"]


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_one_dropped_sync_stops_a_run_in_bfloat16_at_a_real_learning_rate(lora_rank, task, monkeypatch):
    run = task(max_steps=6, optim={"lr": 1e-6}, lora={"rank": lora_rank})
    send_weights, syncs = LearnerWorkerGroup.send_weights, []

    async def drop_the_sync_of_step_3(learners, engines):
        syncs.append(engines)
        if len(syncs) != 1 + 3:
            await send_weights(learners, engines)

    monkeypatch.setattr(LearnerWorkerGroup, "send_weights", drop_the_sync_of_step_3)
    with pytest.raises(rayrl.RunError, match=r"rollout-0 has wrong weights: after the sync to version 3, .* checksums"):
        rayrl.train(rayrl.load_config("task.yaml", {"model.dtype": "bfloat16"}))
    assert [row["step"] for row in read_jsonl(run / "metrics.jsonl")] == [0, 1, 2, 3]
    assert "step-3" in os.listdir(run / "checkpoints")
