"""A model's layers, without its weights. The checks before a run and the learner choose among them alike."""

from collections.abc import Collection
from typing import Any

from rayrl.algorithms.roles import Head
from rayrl.config.model import LoraConfig, ModelConfig
from rayrl.errors import UserError

from .source import load_shape


def auto_class(head: Head) -> Any:
    import transformers

    return transformers.AutoModelForCausalLM if head == "tokens" else transformers.AutoModelForSequenceClassification


def blank_model(model: ModelConfig, head: Head = "tokens") -> Any:
    """Built on the meta device, where it has shapes and no values."""
    import torch

    shape = load_shape(model)
    try:
        with torch.device("meta"):
            return auto_class(head).from_config(shape, trust_remote_code=model.trust_remote_code)
    except (OSError, ValueError) as error:
        raise UserError(f"model.name: cannot build {model.name}: {str(error).splitlines()[0]}") from error


def linear_layers(model: Any) -> dict[str, Any]:
    """The layers that can take an adapter."""
    from torch import nn
    from transformers.pytorch_utils import Conv1D

    head = model.get_output_embeddings() or getattr(model, "score", None)
    return {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear | Conv1D) and m is not head}


def target_layers(layers: Collection[str], lora: LoraConfig) -> list[str]:
    endings = tuple(f".{target}" for target in lora.target_modules) if "all-linear" not in lora.target_modules else ()
    for ending in endings:
        if not any(f".{name}".endswith(ending) for name in layers):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in layers}))
            raise UserError(f"lora.target_modules: {ending[1:]} is not among this model's projections: {known}.")
    return [name for name in layers if not endings or f".{name}".endswith(endings)]
