"""One fault of each kind of actor. benchmarks/chaos.py runs them all."""

import pytest

from benchmarks.chaos import survive
from tests.integration.commands import last_step, rayrl, write_task


def test_a_run_outlives_each_kind_of_actor(tiny_llama, tmp_path):
    faults = [
        ("reward actor", "frozen", "generating"),
        ("rollout actor", "killed", "broadcasting"),
        ("episode worker", "killed", "generating"),
        ("learner", "killed", "saving"),
    ]
    result = survive(faults, tmp_path, tiny_llama, num_actors=1)
    assert result["num_commands"] == 1
    for name in ("reward-0", "rollout-0", "the learners"):
        assert f"Restarting {name}" in result["output"]
    assert "The episode failed on" in result["output"]


@pytest.mark.slow
def test_a_run_gives_up_after_too_many_restarts(tiny_llama, tmp_path):
    write_task(tmp_path, tiny_llama, max_steps=10_000, rollout={"engine": "transformers"}, checkpoint={"every": 0})
    with rayrl(tmp_path, "train", "--config", "task.yaml", "--cluster.max_restarts", 0) as command:
        command.wait_until(lambda: last_step(tmp_path / "run") >= 2)
        (host,) = (one for one in command.processes() if "ray::RewardActor" in " ".join(one.cmdline()))
        host.kill()
        output = command.finish(1)
    assert "Giving up: reward-0 failed" in output and "Traceback" not in output
