"""What a vision-language model makes of an image. Data, engines and learners all ask this, so that they agree.

A chat template writes one image token for an image. The processor expands it to many: those image tokens are the
image's *slots*, which the vision tower fills.
"""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayrl.config.data import DataConfig
from rayrl.config.model import ModelConfig
from rayrl.errors import Unusable, UserError
from rayrl.images import pixels_of
from rayrl.records import Image

from .source import load_model_config, model_file, resolve_model

FAMILIES = ("idefics3", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
Ids = NDArray[np.int32]


def has_tower(model_config: Any) -> bool:
    if getattr(model_config, "vision_config", None) is None or model_config.is_encoder_decoder:
        return False
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    return type(model_config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


class Vision:
    """Turns images into a model's tokens and pixel values.
    The processor is loaded for the first image, so text alone needs none."""

    def __init__(self, model: ModelConfig, data: DataConfig, model_config: Any) -> None:
        self._model, self._source, self.options = model, resolve_model(model), data.image_processor_kwargs
        self.family: str = model_config.model_type
        self.token_id: int = getattr(model_config, "image_token_id", -1)
        self.is_asked_for = model.vision_tower != "auto"
        self._expansions: dict[Any, list[int]] = {}

    @classmethod
    def of(cls, model: ModelConfig, data: DataConfig, *, even_if_refused: bool = False) -> "Vision | None":
        """Returns the model's `Vision`; None unless the model is to see images."""
        if model.vision_tower == "off" or not has_tower(model_config := load_model_config(model)):
            return None
        return cls(model, data, model_config) if even_if_refused or model_config.model_type in FAMILIES else None

    @cached_property
    def processor(self) -> Any:
        from transformers import AutoProcessor

        name, hint = self._model.name, "To train on the text alone, give --model.vision_tower off."
        if self.family not in FAMILIES:
            reason = f"rayrl's updates are shown to be right only for {', '.join(FAMILIES)}"
            if "gemma" in self.family:
                reason = "its image tokens attend to one another both ways, and rayrl's attention is causal"
            raise UserError(f"{name} ({self.family}) cannot be given images: {reason}. {hint}")
        location, hub_kwargs = self._source.holding("processor_config.json")
        try:
            processor = AutoProcessor.from_pretrained(location, **hub_kwargs, **self.options)
        except (OSError, ValueError, ImportError) as error:
            raise UserError(f"Cannot load the processor of {name}: {' '.join(str(error).split())} {hint}") from None
        known = {*vars(processor), *processor.image_processor.valid_kwargs.__annotations__}
        if unknown := sorted(self.options.keys() - known):
            raise UserError(f"data.image_processor_kwargs.{unknown[0]} is no option of {type(processor).__name__}.")
        return processor

    @property
    def is_usable(self) -> bool:
        try:
            return bool(self.processor)
        except UserError:
            if self.options:  # which ask for it
                raise
            return False

    @cached_property
    def chat_template(self) -> str | None:
        """Returns the processor's chat template.
        Older models keep it for the processor alone, and their tokenizer's may know nothing of images."""
        has_own = self._source.holding("chat_template.jinja")[0] == self._source.adapter
        file = None if has_own else model_file(self._source, "chat_template.json")
        return json.loads(Path(file).read_bytes())["chat_template"] if file else None

    def pixels(self, images: Sequence[Image], **options: Any) -> dict[str, Any]:
        """Preprocesses images into the tower's arguments."""
        pixels = list(map(pixels_of, images))
        return dict(self.processor.image_processor([pixels], return_tensors="pt", **options))

    def expansion(self, image: Image) -> list[int]:
        """Returns the tokens that one image's placeholder becomes.
        Raises UserError for a size that the processor refuses."""
        processor = self.processor
        try:
            layout = processor.image_processor.get_number_of_image_patches(image.height, image.width, {})
            if layout not in self._expansions:
                found = processor(text=[processor.image_token], images=[[pixels_of(image)]], add_special_tokens=False)
                self._expansions[layout] = list(map(int, found["input_ids"][0]))
        except ValueError as error:
            raise UserError(
                f"the model cannot read an image of {image.width} x {image.height} pixels: {error}"
            ) from None
        return self._expansions[layout]

    def num_slots(self, image: Image) -> int:
        return self.expansion(image).count(self.token_id)

    def expand(self, token_ids: Sequence[int], images: Sequence[Image]) -> tuple[list[int], list[int]]:
        """Expands each image's placeholder.
        Returns the ids, and how many tokens each given id has become. Raises Unusable."""
        if (count := list(token_ids).count(self.token_id)) > len(images):
            raise Unusable("its text holds the model's image token, with no image for it")
        if count < len(images):
            raise Unusable("the chat template leaves out an image")
        expansions = map(self.expansion, images)
        parts = [next(expansions) if id == self.token_id else [id] for id in token_ids]
        return [id for part in parts for id in part], list(map(len, parts))

    def collapse(self, token_ids: Sequence[int], images: Sequence[Image]) -> list[int]:
        """Undoes `expand`."""
        ids, at = list(token_ids), 0
        for expansion in map(self.expansion, images):
            at = ids.index(self.token_id, at) - expansion.index(self.token_id)
            ids[at : at + len(expansion)] = [self.token_id]
            at += 1
        return ids


class ImageIds:
    """Gives each image an id of its own, below 0, and writes that into its slots.
    All images have the same tokens, so sequences could not be compared otherwise."""

    def __init__(self, vision: Vision) -> None:
        self.vision = vision
        self._images: list[Image] = []
        self._ids: dict[Image, int] = {}

    def __getitem__(self, id: int) -> Image:
        return self._images[~id]

    def written(self, token_ids: Ids, images: Sequence[Image]) -> Ids:
        if not images:
            return token_ids
        for image in images:
            if image not in self._ids:
                self._ids[image] = ~len(self._images)
                self._images.append(image)
        ids = np.repeat([self._ids[image] for image in images], list(map(self.vision.num_slots, images)))
        slots, marked = np.flatnonzero(token_ids == self.vision.token_id), token_ids.copy()
        marked[slots] = ids[: len(slots)]  # a row may have been cut within an image
        return marked

    def erased(self, token_ids: NDArray[Any]) -> NDArray[Any]:
        return np.where(token_ids < 0, self.vision.token_id, token_ids)

    def images_in(self, token_ids: NDArray[Any]) -> tuple[Image, ...]:
        ids, images, at = token_ids[token_ids < 0], [], 0
        while at < len(ids):
            images.append(self[ids[at]])
            at += self.vision.num_slots(images[-1])
        return tuple(images)
