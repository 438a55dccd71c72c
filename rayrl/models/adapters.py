"""Describes for engines the adapter that `model.name` names. Without one, each function finds nothing."""

import json
from pathlib import Path
from typing import Any

from rayrl.config.model import ModelConfig
from rayrl.errors import UserError

from .layers import linear_layers, meta_model, unwrapped_name
from .source import ADAPTER_CONFIG, ADAPTER_PREFIX, ADAPTER_WEIGHTS, load_model_config, resolve_model
from .vision import has_tower


def adapter_rank(model: ModelConfig) -> int:
    folder = resolve_model(model).adapter
    settings: dict[str, Any] = json.loads(Path(folder, ADAPTER_CONFIG).read_text()) if folder else {"r": 0}
    return max([settings["r"], *(settings.get("rank_pattern") or {}).values()])


def adapts_tower(model: ModelConfig) -> bool:
    layers = _own_layers(model).values()
    return bool(layers) and not linear_layers(meta_model(model), with_tower=False).keys() >= set(layers)


def files_for_engines(model: ModelConfig) -> dict[str, bytes] | None:
    """Returns the adapter's files, with its layers named as in the whole model.
    Of an adapter made on the language model alone, engines would otherwise find no layer, and say nothing."""
    if not (folder := resolve_model(model).adapter):
        return None
    files = {name: Path(folder, name).read_bytes() for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)}
    if layers := _own_layers(model):
        from safetensors.torch import load, save

        parts = ((*_split(name), tensor) for name, tensor in load(files[ADAPTER_WEIGHTS]).items())
        files[ADAPTER_WEIGHTS] = save({f"{ADAPTER_PREFIX}{layers[name]}.lora_{side}": x for name, side, x in parts})
        settings = json.loads(files[ADAPTER_CONFIG]) | {"target_modules": list(layers.values())}
        files[ADAPTER_CONFIG] = json.dumps(settings).encode()
    return files


def check_adapter(model: ModelConfig) -> None:
    """Refuses an adapter of layers that its base lacks, which an engine would pass over."""
    _layers_in_base(model)


def _own_layers(model: ModelConfig) -> dict[str, str]:
    """Returns `_layers_in_base` for a model with a vision tower,
    as only that may name its layers otherwise than its adapter does."""
    return _layers_in_base(model) if resolve_model(model).adapter and has_tower(load_model_config(model)) else {}


def _layers_in_base(model: ModelConfig) -> dict[str, str]:
    """Returns the base's name for each layer that the adapter names."""
    if not (folder := resolve_model(model).adapter):
        return {}
    from safetensors import safe_open

    own = {unwrapped_name(name): name for name in linear_layers(meta_model(model))}
    with safe_open(Path(folder, ADAPTER_WEIGHTS), "numpy") as file:
        stored = [layer for layer, _ in map(_split, file.keys())]
    if unknown := [layer for layer in stored if unwrapped_name(layer) not in own]:
        raise UserError(
            f"model.name: the adapter in {folder} is for {unknown[0]}, which is no layer of its base that rayrl "
            "adapts: those are the attention and MLP projections. Merge the adapter with PEFT first."
        )
    return {layer: own[unwrapped_name(layer)] for layer in stored}


def _split(tensor_name: str) -> tuple[str, str]:
    layer, _, side = tensor_name.removeprefix(ADAPTER_PREFIX).partition(".lora_")
    return layer, side
