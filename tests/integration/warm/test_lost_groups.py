"""Scored groups that are lost, as with their node, are generated again. The learners keep their steps."""

import pytest

import rayrl
from rayrl.cluster.rewards import RewardWorkerGroup
from rayrl.runs.jsonl import read_rows
from rayrl.sessions.buffer import RolloutBuffer
from tests.integration.ray_nodes import lost_object
from tests.integration.warm.runs import assert_as_if_unbroken, train


@pytest.fixture(scope="module")
def lost():
    return lost_object()


def lose_a_group_of_batches(monkeypatch, lost, numbers, error=None):
    next_batch, batches = RolloutBuffer.next_batch, []

    async def losing(buffer, *arguments):
        batches.append(batch := await next_batch(buffer, *arguments))
        if len(batches) in numbers:
            batch[0]._ref = lost
            if error:
                raise error
        return batch

    monkeypatch.setattr(RolloutBuffer, "next_batch", losing)


def num_aborted(folder):
    return sum(row["fate"] == "aborted" for row in read_rows(folder / "groups.jsonl"))


@pytest.mark.parametrize("num_learners", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_groups_lost_before_or_after_they_are_sharded(num_learners, lost, tiny_llama, tmp_path, monkeypatch):
    split_tokens, splits = RewardWorkerGroup.split_tokens, []

    async def lose_a_part_of_step_1(*arguments):
        splits.append(parts := await split_tokens(*arguments))
        return [*parts[:-1], [lost]] if len(splits) == 1 else parts

    with monkeypatch.context() as patch:
        patch.setattr(RewardWorkerGroup, "split_tokens", lose_a_part_of_step_1)
        lose_a_group_of_batches(patch, lost, {3})
        result = train(tiny_llama, tmp_path, {"algo": "grpo", "learner.num_actors": num_learners})
    assert (result.metrics["cluster/restarts"], num_aborted(tmp_path)) == (0, 1)
    assert_as_if_unbroken(result, tiny_llama, "grpo")


def test_a_checkpoint_is_written_without_a_lost_group(lost, tiny_llama, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(rayrl.RunError, match="time to save"):
        lose_a_group_of_batches(patch, lost, {2}, rayrl.RunError("time to save"))
        train(tiny_llama, tmp_path, {"algo": "grpo"})
    assert_as_if_unbroken(train(tiny_llama, tmp_path, {"algo": "grpo"}), tiny_llama, "grpo")
    assert num_aborted(tmp_path) == 1


@pytest.mark.slow
def test_a_step_whose_groups_are_always_lost_stops_the_run(lost, tiny_llama, tmp_path, monkeypatch):
    lose_a_group_of_batches(monkeypatch, lost, range(100))
    with pytest.raises(rayrl.RunError, match="groups were lost 5 times"):
        train(tiny_llama, tmp_path)
