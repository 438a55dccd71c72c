"""Loads and asks a model that rayrl saved as its run did, unless the user says otherwise."""

import json
from collections.abc import Iterable
from pathlib import Path

from rayrl import notices
from rayrl.config import Config
from rayrl.config.schema import with_options
from rayrl.errors import UserError
from rayrl.models.notes import ADAPTER_FOLDER, read_notes
from rayrl.models.source import locate_model

QUESTION_OPTIONS = ("data.system_prompt", "data.prompt_template", "sampling.stop")


def with_qlora_resolved(config: Config, options: Iterable[str], trains: bool) -> Config:
    """A QLoRA adapter fits only the 4-bit base, and quantising the merged model would round the adapter away."""
    for option in options:
        source = locate_model(config.model_named_by(option), option)
        quantises = option == "model.name" and trains and config.lora.quantize
        if not read_notes(source).four_bit_base or quantises == bool(source.adapter):
            continue
        if source.adapter:
            raise UserError(
                f"{option}: the adapter in {source.adapter} was trained on a 4-bit base, and would be another model on "
                "the unquantised one. Name the merged model (see docs/exports.md), or train on it with lora.quantize."
            )
        if not (adapter := Path(source.base, ADAPTER_FOLDER)).is_dir():
            raise UserError(
                f"model.name: {source.base} was merged from a QLoRA adapter, which lora.quantize would round away. "
                f"Give the path of its folder {ADAPTER_FOLDER}/ as model.name, or turn lora.quantize off."
            )
        config = with_options(config, model={"name": str(adapter)})
    return config


def as_saved(config: Config, trains: bool) -> Config:
    """An evaluation asks its questions as the model's run did. Training has data of its own, and inherits no prompt."""
    source = locate_model(config.model)
    notes = read_notes(source)
    for option in QUESTION_OPTIONS:
        section, name = option.split(".")
        if (value := getattr(notes, name)) and not config.is_given(option):
            notice = notices.SAVED_OPTION_UNUSED if trains else notices.SAVED_OPTION_USED
            notice(option=option, value=json.dumps(value, ensure_ascii=False))
            config = config if trains else with_options(config, **{section: {name: value}})
    is_free = config.model.dtype == "auto" and not (trains and config.lora.quantize)
    if is_free and read_notes(source.without_adapter).needs_float32:
        notices.COMPUTES_IN_FLOAT32(model=source.base)
        config = with_options(config, model={"dtype": "float32"})
    return config
