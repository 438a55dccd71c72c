"""A run knows which weights its models' names stood for, and keeps to them."""

import json
import os
import pickle
import shutil

import pytest
import torch
from safetensors.torch import save_file

from rayrl.algorithms.auxiliary import TEACHER
from rayrl.config import load_config
from rayrl.models import identity
from rayrl.models.source import load_model_config, resolve_model
from rayrl.prepare.preflight import prepare
from rayrl.rewards.models import RewardModel
from tests.tiny import save_tiny_model, save_tiny_scorer

OLD, NEW = "a" * 40, "b" * 40


def fingerprints(name):
    return identity.fingerprints(load_config(None, {"model.name": str(name)}), ["model.name"])


def prepared(options, earlier=None):
    config = load_config(None, {"sampling.max_new_tokens": 8, "rollout.engine": "transformers"} | options)
    config = identity.pinned(config, earlier or {})
    return prepare(config, starts_here=False, dataset=[{"prompt": "Why?", "answer": "4"}])


def write_adapter(folder, base, alpha=8):
    folder.mkdir(parents=True, exist_ok=True)
    settings = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": 4, "lora_alpha": alpha}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    factors = {"A": torch.ones(4, 128), "B": torch.ones(128, 4)}
    tensors = {f"base_model.model.model.layers.0.self_attn.q_proj.lora_{k}.weight": x for k, x in factors.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """`publish(repo, commit)` moves main in the Hub's cache, and gives the commit's folder to fill."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))

    def publish(repo, commit):
        folder = tmp_path / f"models--{repo.replace('/', '--')}"
        (folder / "refs").mkdir(parents=True, exist_ok=True)
        (folder / "refs/main").write_text(commit)
        return folder / "snapshots" / commit

    return publish


def test_a_folder_is_known_by_its_content(tiny_llama, tmp_path):
    copy = shutil.copytree(tiny_llama, tmp_path / "copy")
    os.utime(copy / "model.safetensors", (0, 0))
    (copy / "README.md").write_text("Mine.")
    assert fingerprints(copy) == fingerprints(tiny_llama)
    save_tiny_model(copy, seed=1)
    assert identity.changed(fingerprints(tiny_llama), fingerprints(copy)) == ["model.name"]
    assert identity.changed({}, fingerprints(copy)) == []


def test_a_long_file_is_sampled_in_every_tensor(tmp_path, monkeypatch):
    for name, value in {"WHOLE_BYTES": 0, "PIECE_BYTES": 64, "NUM_PIECES": 2}.items():
        monkeypatch.setattr(identity, name, value)
    (tmp_path / "config.json").write_text("{}")
    tensors = {str(size): torch.zeros(size) for size in (3, 5000, 1, 700, 20)}
    seen = set()
    for tensor in (torch.zeros(1), *tensors.values()):
        tensor += 1
        save_file(tensors, tmp_path / "model.safetensors")
        seen.add(fingerprints(tmp_path)["model.name"])
    assert len(seen) == 1 + len(tensors)


def test_an_adapter_and_its_base_are_known_apart(tiny_llama, tmp_path):
    adapter, moved = write_adapter(tmp_path / "adapter", tiny_llama), shutil.copytree(tiny_llama, tmp_path / "moved")
    first = fingerprints(adapter)
    assert fingerprints(write_adapter(adapter, moved)) == first
    assert identity.changed(first, fingerprints(write_adapter(adapter, moved, alpha=16))) == ["model.name"]
    save_tiny_model(moved, seed=1)
    assert identity.changed(first, fingerprints(write_adapter(adapter, moved))) == ["the base of model.name"]


def test_actors_and_a_resume_keep_to_the_commit_after_main_has_moved(publish):
    def release(commit, size):
        save_tiny_model(publish("me/base", commit), intermediate_size=size)
        write_adapter(publish("me/adapter", commit), "me/base", alpha=size)
        save_tiny_model(publish("me/teacher", commit), intermediate_size=size)
        save_tiny_scorer(publish("me/scorer", commit), intermediate_size=size)

    options = {"model.name": "me/adapter", "teacher.name": "me/teacher", "algo": "distill"}
    options |= {"reward.functions": "reward_model", "reward.model": "me/scorer"}
    release(OLD, 32)
    first = prepared(options)
    assert first.models == {
        "model.name": f"me/adapter@{OLD}",
        "the base of model.name": f"me/base@{OLD}",
        "teacher.name": f"me/teacher@{OLD}",
        "reward.model": f"me/scorer@{OLD}",
    }
    release(NEW, 64)
    resumed = prepared(options, first.models)
    assert resumed.models == first.models
    for config in (pickle.loads(pickle.dumps(first.config)), resumed.config):
        assert resolve_model(config.model).adapter.endswith(OLD)
        shapes = map(load_model_config, (config.model, config.model_of(TEACHER)))
        scorer = RewardModel(config.reward, "meta").model.config
        assert [shape.intermediate_size for shape in (*shapes, scorer)] == [32] * 3
    assert identity.changed(first.models, prepared(options).models) == list(first.models)


def test_only_the_models_that_the_run_loads_are_looked_for(tiny_llama, tiny_scorer):
    endpoint = {"reward.judge": "endpoint", "reward.judge_url": "http://127.0.0.1:1/v1", "reward.judge_model": "served"}
    assert list(prepared({"model.name": tiny_llama} | endpoint).models) == ["model.name"]
    options = {"algo": "ppo", "critic.name": tiny_scorer, "reward.judge": "model", "reward.judge_model": tiny_llama}
    found = prepared({"model.name": tiny_llama} | options).models
    assert list(found) == ["model.name", "critic.name", "reward.judge_model"]
