"""Loads a reward model or a judge's model, whole or as a PEFT adapter on its base."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from rayrl.config.model import ModelConfig
from rayrl.errors import UserError
from rayrl.models.notes import read_notes
from rayrl.models.source import ADAPTER_PREFIX, OWN_KERNELS, ModelSource, locate_model, use_plain_outputs

HEADS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")  # their rows are the classes


def load_scorer(auto_class: Any, model: ModelConfig, option: str, device: str) -> tuple[Any, Any]:
    """Loads a model and its tokenizer.
    On the `meta` device it takes no memory, and is only checked. Errors name `option`."""
    source = locate_model(model, option)
    has_bfloat16 = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    may_round = has_bfloat16 and not read_notes(source.without_adapter).needs_float32
    options = {"dtype": torch.bfloat16 if may_round else torch.float32, **OWN_KERNELS, **source.hub_kwargs}
    if device == "meta":
        options["device_map"] = "meta"
    try:
        location, hub_kwargs = source.holding("tokenizer_config.json")
        tokenizer = AutoTokenizer.from_pretrained(location, **hub_kwargs)
        stored = _adapter_weights(source)
        model_config = AutoConfig.from_pretrained(source.base, **source.hub_kwargs)
        if auto_class is AutoModelForSequenceClassification:
            _take_classes(model_config, stored, source)
        loaded, info = auto_class.from_pretrained(
            source.base, config=model_config, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    except (OSError, ValueError) as error:
        raise UserError(f"{option}: {model.name} could not be loaded: {error}") from None

    unloaded = {*info["missing_keys"], *(name for name, *_ in info["mismatched_keys"])}
    if missing := sorted(unloaded - stored.keys()):
        remedy = " Save the adapter with its head: task_type SEQ_CLS, or modules_to_save." if source.adapter else ""
        raise UserError(
            f"{option}: {model.name} has no weights for {missing[0]}, so its scores would be random.{remedy}"
        )
    if source.adapter:
        loaded = _with_adapter(loaded, source.adapter, stored, option)
    use_plain_outputs(loaded)
    return loaded.to(device).eval(), tokenizer


def _adapter_weights(source: ModelSource) -> dict[str, torch.Tensor]:
    """Returns the adapter's tensors, by their names in the base model."""
    if not source.adapter:
        return {}
    from peft import load_peft_weights

    stored = load_peft_weights(source.adapter, "cpu")
    return {name.removeprefix(ADAPTER_PREFIX).replace(".base_layer.", "."): tensor for name, tensor in stored.items()}


def _take_classes(model_config: Any, stored: dict[str, torch.Tensor], source: ModelSource) -> None:
    """Gives the base's config the classes of the adapter's head."""
    if source.adapter and Path(source.adapter, "config.json").is_file():
        own = AutoConfig.from_pretrained(source.adapter, trust_remote_code=source.hub_kwargs["trust_remote_code"])
        model_config.id2label, model_config.label2id = own.id2label, own.label2id
        model_config.problem_type = own.problem_type
    for head in HEADS:
        if head in stored and len(stored[head]) != model_config.num_labels:
            model_config.num_labels = len(stored[head])


def _with_adapter(base: Any, folder: str, stored: dict[str, torch.Tensor], option: str) -> Any:
    from peft import PeftModel

    own = base.state_dict()
    layers = {name for name, _ in base.named_modules()}
    if strays := [name for name in stored if ".lora_" in name and name.partition(".lora_")[0] not in layers]:
        raise UserError(f"{option}: the adapter in {folder} has {strays[0]}, which is in no layer of its base.")
    if misfits := [name for name in stored.keys() & own.keys() if stored[name].shape != own[name].shape]:
        raise UserError(f"{option}: {misfits[0]} has another shape in the adapter in {folder} than in its base.")
    if base.device.type == "meta":
        return base
    base.load_state_dict({name: stored[name] for name in stored.keys() & own.keys()}, strict=False)
    return PeftModel.from_pretrained(base, folder).merge_and_unload()
