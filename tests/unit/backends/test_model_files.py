import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from rayrl.config.model import LoraConfig, ModelConfig
from rayrl.errors import UserError
from rayrl.learners.model.loading import LoadedModel
from rayrl.learners.model.lora import Factors, join
from rayrl.models.source import load_tokenizer, resolve_model
from tests.tiny import tiny_model

QUERY = "model.layers.0.self_attn.q_proj"


def write_adapter(folder, base, layer=QUERY, **settings):
    """Of rank 4 and all ones, so each weight of the layer changes by 4 x scale."""
    settings = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": 4, "lora_alpha": 8, **settings}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    tensors = {"lora_A": torch.ones(4, 128), "lora_B": torch.ones(128, 4)}
    save_file(
        {f"base_model.model.{layer}.{side}.weight": tensor for side, tensor in tensors.items()},
        folder / "adapter_model.safetensors",
    )
    return ModelConfig(name=str(folder), dtype="float32")


def load(model, **lora):
    loaded = LoadedModel(model, LoraConfig(**lora), 0, torch.device("cpu"), sharded=False)
    loaded.materialize_all()
    return loaded.model


def test_an_adapter_resolves_to_its_base_and_borrows_its_tokenizer(tiny_llama, tmp_path):
    model = write_adapter(tmp_path, tiny_llama, revision="abc")
    source = resolve_model(model)
    assert (source.base, source.adapter, source.hub_kwargs["revision"]) == (tiny_llama, str(tmp_path), "abc")
    assert load_tokenizer(model).eos_token_id == 2


def test_a_relative_folder_becomes_absolute(tiny_llama, monkeypatch):
    monkeypatch.chdir(Path(tiny_llama).parent)
    source = resolve_model(ModelConfig(name=Path(tiny_llama).name))
    assert (source.base, source.adapter) == (tiny_llama, None)


def test_a_missing_model_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "final").mkdir()
    cases = {
        "": "model.name is not set",
        "/no/such/folder": "/no/such/folder is neither a folder nor",
        "nobody/nothing": "nobody/nothing is neither a folder nor",
        str(tmp_path): "Did you mean .*final",
    }
    for name, message in cases.items():
        with pytest.raises(UserError, match=message):
            resolve_model(ModelConfig(name=name))
    with pytest.raises(UserError, match=r"base_model_name_or_path in .*/gone is neither"):
        resolve_model(write_adapter(tmp_path, tmp_path / "gone"))


def test_resolving_imports_no_torch(tiny_llama):
    code = (
        "import sys; from rayrl.config.model import ModelConfig; from rayrl.models.source import resolve_model;"
        "resolve_model(ModelConfig(name=sys.argv[1])); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tiny_llama], check=True)


@pytest.mark.parametrize(("settings", "change"), [({}, 4 * 8 / 4), ({"use_rslora": True}, 4 * 8 / 2)])
def test_an_adapter_is_merged_with_its_scale(tiny_llama, tmp_path, settings, change):
    merged = load(write_adapter(tmp_path, tiny_llama, **settings)).get_submodule(QUERY).weight
    torch.testing.assert_close(merged, tiny_model().get_submodule(QUERY).weight + change)


def test_an_adapter_that_would_load_wrongly_is_refused(tiny_llama, tmp_path):
    with pytest.raises(UserError, match="it uses use_dora"):
        load(write_adapter(tmp_path, tiny_llama, use_dora=True))
    with pytest.raises(UserError, match=r"lm_head\.lora_A\.weight .* belongs to no"):
        load(write_adapter(tmp_path, tiny_llama, layer="lm_head"))


def test_an_unknown_target_lists_the_known_ones(tiny_llama):
    with pytest.raises(UserError, match=r"proj is not among .* down_proj, gate_proj, k_proj"):
        load(ModelConfig(name=tiny_llama, dtype="float32"), rank=2, target_modules=("q_proj", "proj"))


def test_files_without_a_head_are_refused(tmp_path):
    tiny_model("qwen2").base_model.save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"lack the weight lm_head\.weight"):
        load(ModelConfig(name=str(tmp_path), dtype="float32"))


def test_joined_adapters_add_up_and_share_one_rank():
    def factors(rank, scale):
        return Factors(torch.ones(rank, 3), torch.ones(5, rank), scale)

    joined = join({"x": factors(1, 2), "y": factors(1, 2)}, {"y": factors(2, 10), "z": factors(2, 10)})
    assert {name: (len(a), (scale * b @ a).unique().item()) for name, (a, b, scale) in joined.items()} == {
        "x": (3, 2),
        "y": (3, 22),
        "z": (3, 20),
    }
