"""A learner that shares its GPU with vLLM. What only CUDA can do is replaced."""

from concurrent.futures import Future
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import ray
import torch

from rayrl.learners.actor import LearnerActor
from rayrl.sync import client, ipc


@pytest.mark.parametrize("method", ["checksums", "canary", "export"])
def test_torchs_cache_is_emptied_before_the_engine_wakes(method, tmp_path, monkeypatch):
    actor, calls = LearnerActor.__new__(LearnerActor), Mock()
    actor._spec, actor._sender, actor._learner = SimpleNamespace(shares_gpu=True), calls.sender, calls.learner
    monkeypatch.setattr(torch.cuda, "empty_cache", calls.empty_cache)
    getattr(actor, method)(*[tmp_path] * (method == "export"))
    assert [name.rpartition(".")[2] for name, *_ in calls.mock_calls] == [method, "empty_cache"]


@pytest.mark.parametrize("variable", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_expandable_segments_are_turned_off_and_other_settings_kept(variable, monkeypatch):
    before = torch._C._accelerator_getAllocatorSettings()
    monkeypatch.setenv(variable, "expandable_segments: True,max_split_size_mb:512")
    ipc.disable_expandable_segments()
    after = torch._C._accelerator_getAllocatorSettings()
    torch._C._accelerator_setAllocatorSettings(before)
    assert after == "expandable_segments:False,max_split_size_mb:512"


def engine_beside(learner_ranks, error=None):
    engine, answer = Mock(), Future()
    answer.set_exception(error) if error else answer.set_result(learner_ranks)
    for method in (engine.learner_ranks, engine.join_broadcast, engine.start_update, engine.receive):
        method.remote.return_value = answer
    return engine


def test_each_engine_gets_the_handles_of_its_own_gpus(monkeypatch):
    monkeypatch.setattr(torch, "cuda", Mock())
    monkeypatch.setattr("torch.multiprocessing.reductions.reduce_tensor", lambda tensor: (None, len(tensor)))
    monkeypatch.setattr(client.ray, "wait", Mock())
    monkeypatch.setattr(client.ray, "get", lambda call, timeout: call.result())
    ranks = SimpleNamespace(
        on_first_rank=lambda action: action(),
        from_all_ranks=lambda own: [(f"gpu{rank}", [(rank, handle) for handle in own[1]]) for rank in range(6)],
    )
    dead, last = engine_beside(range(2, 4), ray.exceptions.RayError()), engine_beside(range(4, 6))  # the first is down
    weights = {"a": torch.ones(1), "b": torch.ones(2)}
    ipc.IpcSender(client.EngineClient([dead, last], 2, 1), ranks, 100).send(iter(weights.items()))
    [info] = last.receive.remote.call_args.args
    assert info["names"] == ["a", "b"] and not dead.receive.remote.called
    assert info["ipc_handles"] == [{"gpu4": (4, 1), "gpu5": (5, 1)}, {"gpu4": (4, 2), "gpu5": (5, 2)}]
