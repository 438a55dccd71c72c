"""Turns the live model back into the tensors and files that transformers and vLLM read."""

import copy
import json
import re
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from rayrl.cluster import progress
from rayrl.config import Config
from rayrl.models.chat import Chat
from rayrl.models.source import ADAPTER_CONFIG, ModelSource, model_file, pad_id_of
from rayrl.models.vision import has_tower
from rayrl.storage import files_in, reaching, upload

from .. import mesh
from .loading import LoadedModel
from .lora import Adapter, is_transposed

FILE_BYTES = 2 << 30  # also the most that rank 0 holds while it exports
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def stored_weights(
    loaded: LoadedModel,
    parameters: dict[str, nn.Parameter],
    gather: Callable[[str], Tensor],
    merged: Adapter,
    dtype: torch.dtype,
) -> Iterator[tuple[str, Tensor]]:
    """The model without its LoRA layers and with `merged` added, a layer at a time, named and laid out as in its
    files. Buffers keep their type: a router's float32 bias decides which experts run."""
    model = loaded.model
    transient = {name for name, _ in model.named_non_persistent_buffers()}
    buffers = {name: buffer for name, buffer in model.named_buffers() if name not in transient}

    def value(name: str) -> Tensor:
        if name in buffers:
            return buffers[name]
        owner, _, kind = name.rpartition(".")
        layer = model.get_submodule(owner)
        if quant_state := getattr(parameters[name], "quant_state", None):
            from bitsandbytes.functional import dequantize_4bit

            weight = dequantize_4bit(parameters[name].data, quant_state)
            weight = weight.T if is_transposed(layer) else weight
        else:
            weight = gather(name)
        if kind == "weight" and (factors := merged.get(owner.removesuffix(".base_layer"))):
            weight = factors.added_to(weight, layer)
        return weight.to(dtype)

    # A stored tensor can be made of several live ones, but never of two layers'.
    names = sorted((name for name in parameters | buffers if ".lora_" not in name), key=_layer_of)
    for _, group in groupby(names, _layer_of):
        tensors = {name.replace(".base_layer.", "."): value(name) for name in group}
        for name, tensor in revert_weight_conversion(model, tensors).items():
            yield name, tensor.contiguous()


def write_weights(folder: Path, weights: Iterator[tuple[str, Tensor]], loaded: LoadedModel) -> None:
    """Collective. Rank 0 writes a full model's weights and config."""
    files: dict[str, str] = {}  # by tensor name
    held: dict[str, Tensor] = {}
    total = written = 0

    def flush(file: str) -> None:
        mesh.on_first_rank(partial(save_file, held, folder / file, metadata={"format": "pt"}))
        files.update(dict.fromkeys(held, file))
        held.clear()

    count = 0
    for name, tensor in weights:
        if total - written >= FILE_BYTES:
            count += 1
            flush(f"model-{count:05}.safetensors")
            written = total
        total += tensor.nbytes
        progress.advance()
        if mesh.rank() == 0:
            held[name] = tensor.to("cpu", copy=True)
    flush(f"model-{count + 1:05}.safetensors" if count else "model.safetensors")

    def describe() -> None:
        if count:
            index = {"metadata": {"total_size": total}, "weight_map": files}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        config = copy.deepcopy(loaded.stored_config)
        vars(config).pop("quantization_config", None)
        config.architectures = [type(loaded.model).__name__]
        if loaded.model.is_remote_code():
            custom_object_save(loaded.model, folder, config=config)
        config.save_pretrained(folder)

    mesh.on_first_rank(describe)


def write_companions(folder: Path, files: dict[str, bytes], loaded: LoadedModel, config: Config) -> None:
    """Collective. Rank 0 writes `files`, and the run's stop tokens, tokenizer and chat template."""

    def write() -> None:
        for name, content in files.items():
            (folder / name).write_bytes(content)
        chat = Chat.of(config.model, config.data)
        if loaded.head == "number":
            chat.tokenizer.pad_token_id = pad_id_of(chat.tokenizer)
        else:
            _write_stop_ids(folder, copy.deepcopy(loaded.model.generation_config), chat.stop_ids)
        if has_tower(loaded.model.config):
            _copy_processor(folder, loaded.source)
        chat.save_tokenizer(folder)

    mesh.on_first_rank(write)


def _copy_processor(folder: Path, source: ModelSource) -> None:
    """As files, since a run on text alone never loads it. One that did then writes its own over these."""
    for name in PROCESSOR_FILES:
        if file := model_file(source, name):
            shutil.copyfile(file, folder / name)


def _write_stop_ids(folder: Path, generation: Any, stop_ids: list[int]) -> None:
    generation.eos_token_id = stop_ids[0] if len(stop_ids) == 1 else stop_ids or None
    generation._from_model_config = False  # or transformers may take the model's config in its place
    # `save_pretrained` refuses settings that many published models have, such as a temperature without sampling.
    generation.to_json_file(folder / "generation_config.json")


def upload_model(folder: Path, target: Path) -> None:
    """A model loads only with its config, so that goes first from the old one and comes last with the new."""
    configs = ("config.json", ADAPTER_CONFIG)
    with reaching(target):
        for old in sorted(files_in(target).values(), key=lambda file: file.name not in configs):
            old.unlink()
        for name, file in sorted(files_in(folder).items(), key=lambda pair: pair[0] in configs):
            upload(file, target / name, progress.advance)


def _layer_of(name: str) -> str:
    match = re.match(r".*?\.\d+\.", name)
    return match.group() if match else name
