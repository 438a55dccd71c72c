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

from rayrl.config import Config
from rayrl.models.chat import Chat
from rayrl.models.notes import Notes
from rayrl.models.source import ModelSource, model_file, pad_id_of
from rayrl.models.vision import has_tower
from rayrl.process import progress

from .. import mesh
from .loading import LoadedModel
from .lora import Adapter, Factors, is_transposed
from .rounding import Rounding

FILE_BYTES = 2 << 30  # also the most that rank 0 holds while it exports
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def stored_weights(
    loaded: LoadedModel,
    parameters: dict[str, nn.Parameter],
    gather: Callable[[str], Tensor],
    merged: Adapter,
    dtype: torch.dtype,
) -> Iterator[tuple[str, Tensor]]:
    """Yields the model's tensors without its LoRA layers and with `merged` added, a layer at a time, named and laid out
    as in its files. Buffers keep their type: a router's float32 bias decides which experts run."""
    model = loaded.model
    transient = {name for name, _ in model.named_non_persistent_buffers()}
    buffers = {name: buffer for name, buffer in model.named_buffers() if name not in transient}

    def value(name: str) -> Tensor:
        return buffers[name] if name in buffers else _merge(model, name, gather, merged)[1].to(dtype)

    # A stored tensor can be made of several live ones, but never of two layers'.
    names = sorted((name for name in parameters | buffers if ".lora_" not in name), key=_layer_of)
    for _, group in groupby(names, _layer_of):
        tensors = {name.replace(".base_layer.", "."): value(name) for name in group}
        for name, tensor in revert_weight_conversion(model, tensors).items():
            yield name, tensor.contiguous()


def rounding_of_merge(loaded: LoadedModel, gather: Callable[[str], Tensor], merged: Adapter) -> Rounding:
    """Measures how much of the adapter's change bfloat16 would lose. Collective, and the same on all ranks."""
    parts = []
    for name, _ in loaded.model.named_parameters():
        if _factors_of(name, merged):
            parts.append(Rounding.of(*_merge(loaded.model, name, gather, merged)))
            progress.advance()
    return mesh.from_all_ranks(Rounding.total(parts))[0]


def write_weights(folder: Path, weights: Iterator[tuple[str, Tensor]], loaded: LoadedModel, dtype: torch.dtype) -> None:
    """Writes a full model's weights and config, on rank 0. Collective."""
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
        _set_dtype(config, dtype)
        config.architectures = [type(loaded.model).__name__]
        if loaded.model.is_remote_code():
            custom_object_save(loaded.model, folder, config=config)
        config.save_pretrained(folder)

    mesh.on_first_rank(describe)


def write_companions(folder: Path, files: dict[str, bytes], loaded: LoadedModel, config: Config, **facts: bool) -> None:
    """Writes `files`, and the run's stop tokens, tokenizer, chat template and notes, on rank 0.
    `facts` are fields of the notes. Collective."""
    asked = {"system_prompt": config.data.system_prompt, "prompt_template": config.data.prompt_template}
    notes = Notes.model_validate({**asked, "stop": config.sampling.stop, **facts})

    def write() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in (files | notes.as_file()).items():
            (folder / name).write_bytes(content)
        chat = Chat.of(config.model, config.data)
        if loaded.head == "value":
            chat.tokenizer.pad_token_id = pad_id_of(chat.tokenizer)
        else:
            _write_stop_ids(folder, copy.deepcopy(loaded.model.generation_config), chat.stop_ids)
        if has_tower(loaded.model.config):
            _copy_processor(folder, loaded.source)
        chat.save_tokenizer(folder)

    mesh.on_first_rank(write)


def _merge(model: nn.Module, name: str, gather: Callable[[str], Tensor], merged: Adapter) -> tuple[Tensor, Tensor]:
    """Returns a whole parameter, before and after `merged` is added to it in float32."""
    parameter, layer = model.get_parameter(name), model.get_submodule(name.rpartition(".")[0])
    if quant_state := getattr(parameter, "quant_state", None):
        from bitsandbytes.functional import dequantize_4bit

        weight = dequantize_4bit(parameter.data, quant_state)
        weight = weight.T if is_transposed(layer) else weight
    else:
        weight = gather(name)
    return weight, factors.added_to(weight, layer) if (factors := _factors_of(name, merged)) else weight


def _factors_of(name: str, adapter: Adapter) -> Factors | None:
    owner, _, kind = name.rpartition(".")
    return adapter.get(owner.removesuffix(".base_layer")) if kind == "weight" else None


def _set_dtype(config: Any, dtype: torch.dtype) -> None:
    config.dtype = dtype
    for part in filter(None, (getattr(config, name) for name in config.sub_configs)):
        _set_dtype(part, dtype)


def _copy_processor(folder: Path, source: ModelSource) -> None:
    """Copies the processor's files, since a run on text alone never loads it.
    A run that did then writes its own over these."""
    for name in PROCESSOR_FILES:
        if file := model_file(source, name):
            shutil.copyfile(file, folder / name)


def _write_stop_ids(folder: Path, generation: Any, stop_ids: list[int]) -> None:
    generation.eos_token_id = stop_ids[0] if len(stop_ids) == 1 else stop_ids or None
    generation._from_model_config = False  # or transformers may take the model's config in its place
    # `save_pretrained` refuses settings that many published models have, such as a temperature without sampling.
    generation.to_json_file(folder / "generation_config.json")


def _layer_of(name: str) -> str:
    match = re.match(r".*?\.\d+\.", name)
    return match.group() if match else name
