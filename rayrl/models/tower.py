"""Runs a model's vision tower apart from the rest, so that an image is encoded once for all who read it."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rayrl.records import Image

from .vision import Vision


class Encoded(NamedTuple):
    features: Tensor  # [slots, levels, D]. Qwen3-VL adds those after the first to its first layers' outputs
    grid: Tensor | None  # Qwen's frames, rows and columns, from which the slots get their rotary positions


def encode(model: Any, vision: Vision, images: Sequence[Image], device: torch.device, **options: Any) -> list[Encoded]:
    """Encodes images in one call of the tower. `options` are the image processor's."""
    inputs = {name: values.to(device) for name, values in vision.pixels(images, **options).items()}
    output = model.base_model.get_image_features(**inputs, return_dict=True)
    levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    features = torch.stack([torch.cat(list(level)) for level in levels], dim=1)
    sizes = [len(features)] if len(images) == 1 else list(map(vision.num_slots, images))
    return list(map(Encoded, features.split(sizes), inputs.get("image_grid_thw", [None] * len(images))))


def as_argument(model: Any, features: Tensor) -> dict[str, Any]:
    """Returns the model's keyword argument that fills the image tokens of its input with these features, in order."""
    first, *deeper = features.unbind(1)
    is_split = has_grid(model)  # Qwen takes a tensor for each image, and joins them
    output = SimpleNamespace(pooler_output=[first] if is_split else first, deepstack_features=[[x] for x in deeper])
    return {"mm_encoder_outputs": {"image": output}}


def has_grid(model: Any) -> bool:
    return hasattr(model.base_model, "get_rope_index")
