"""LoRA adapters: adding one to a model, and reading, joining and writing their files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rayrl.config.model import LoraConfig
from rayrl.errors import UserError
from rayrl.models.layers import linear_layers, target_layers, unwrapped_name
from rayrl.models.source import ADAPTER_CONFIG, ADAPTER_PREFIX, ADAPTER_WEIGHTS, ModelSource
from rayrl.seeds import derive_seed


class Factors(NamedTuple):
    """A layer's LoRA matrices. Its weight changes by scale * b @ a."""

    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    scale: float

    def added_to(self, weight: Tensor, layer: nn.Module) -> Tensor:
        delta = self.scale * self.b.to(weight.device).float() @ self.a.to(weight.device).float()
        return weight.float() + (delta.T if is_transposed(layer) else delta)


Adapter = dict[str, Factors]  # by the layer's name


def is_transposed(layer: nn.Module) -> bool:
    """Tells whether a layer's files store its weight as [in, out], as GPT-2's do."""
    return getattr(layer, "source_cls", type(layer)) is Conv1D


def add_adapter(model: PreTrainedModel, lora: LoraConfig, seed: int, with_tower: bool) -> dict[str, Any]:
    """Freezes the model, adds a trainable adapter, and returns PEFT's layers by name."""
    import peft

    layers = linear_layers(model, with_tower)
    names = target_layers(layers, lora)
    transposed = isinstance(layers[names[0]], Conv1D)
    settings = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=names, fan_in_fan_out=transposed)
    peft.inject_adapter_in_model(settings, model)

    adapted = {name: model.get_submodule(name) for name in names}
    for name, layer in adapted.items():
        # PEFT's distribution, drawn again so that it depends on neither the device nor the stored type.
        a = layer.lora_A["default"].weight
        generator = torch.Generator().manual_seed(derive_seed(seed, "lora", name))
        a.data = torch.empty(a.shape).uniform_(-1, 1, generator=generator) / a.shape[1] ** 0.5
    return adapted


@contextmanager
def switched_off(adapted: dict[str, Any]) -> Iterator[None]:
    """Disables the adapter during the block.
    PEFT's own switch also changes `requires_grad` and the order of calls, which sharded backends rely on."""
    for layer in adapted.values():
        layer.set_scale("default", 0)
    try:
        yield
    finally:
        for layer in adapted.values():
            layer.set_scale("default", 1)


def attach_frozen(model: PreTrainedModel, adapter: Adapter, device: torch.device, dtype: torch.dtype) -> None:
    """Adds an earlier run's adapter to the layers' outputs. Merged into 4-bit weights, it would be rounded away."""

    def add(a: Tensor, b: Tensor, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output + F.linear(F.linear(inputs[0], a), b)

    for name, (a, b, scale) in adapter.items():
        model.get_submodule(name).register_forward_hook(
            partial(add, a.to(device, dtype), (scale * b).to(device, dtype))
        )


def read_adapter(folder: str, model: PreTrainedModel) -> Adapter:
    settings = json.loads(Path(folder, ADAPTER_CONFIG).read_text())
    stored = safetensors.torch.load_file(Path(folder, ADAPTER_WEIGHTS))
    tensors = {unwrapped_name(name): tensor for name, tensor in stored.items()}
    adapter = {}
    for name in linear_layers(model):
        if f"{(key := ADAPTER_PREFIX + unwrapped_name(name))}.lora_A.weight" in tensors:
            a, b = (tensors.pop(f"{key}.lora_{side}.weight").float() for side in "AB")
            adapter[name] = Factors(a, b, settings["lora_alpha"] / len(a) ** (0.5 if settings.get("use_rslora") else 1))
    if tensors:
        raise UserError(
            f"model.name: {min(tensors)} in {folder} belongs to no attention or MLP projection of the base model. "
            "Merge the adapter with PEFT first."
        )
    return adapter


def join(first: Adapter, second: Adapter) -> Adapter:
    """Returns one adapter with the effect of both: B1 A1 + B2 A2 = [B1 B2] [A1; A2].
    Zeros give all layers the same rank."""
    joined = {}
    for name in first | second:
        parts = [adapter[name] for adapter in (first, second) if name in adapter]
        joined[name] = torch.cat([part.a for part in parts]), torch.cat([part.scale * part.b for part in parts], dim=1)
    rank = max(len(a) for a, _ in joined.values())
    return {
        name: Factors(F.pad(a, (0, 0, 0, rank - len(a))), F.pad(b, (0, rank - len(a))), 1.0)
        for name, (a, b) in joined.items()
    }


def adapter_files(adapter: Adapter, source: ModelSource, dtype: torch.dtype) -> dict[str, bytes]:
    """Returns PEFT's two files by name, for an adapter whose layers have one rank and one scale."""
    first = next(iter(adapter.values()))
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source.base,
        "revision": source.hub_kwargs["revision"],
        "r": len(first.a),
        "lora_alpha": first.scale * len(first.a),
        "target_modules": list(adapter),
    }
    tensors = {
        f"{ADAPTER_PREFIX}{name}.lora_{side}.weight": tensor.to(dtype).contiguous()
        for name, (a, b, _) in adapter.items()
        for side, tensor in (("A", a), ("B", b))
    }
    return {
        ADAPTER_CONFIG: json.dumps(settings, indent=2).encode(),
        ADAPTER_WEIGHTS: safetensors.torch.save(tensors, metadata={"format": "pt"}),
    }
