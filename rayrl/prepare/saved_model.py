"""Loads and prompts a model that rayrl saved as its run did, unless the user says otherwise."""

import json
from collections.abc import Iterable
from pathlib import Path

from rayrl import notices
from rayrl.config import Config, Settings
from rayrl.errors import UserError
from rayrl.models.notes import ADAPTER_FOLDER, read_notes
from rayrl.models.source import locate_model

PROMPT_OPTIONS = ("data.system_prompt", "data.prompt_template", "sampling.stop")


def qlora_settings(config: Config, options: Iterable[str], trains: bool) -> Settings:
    """Points `model.name` at the adapter of a merged QLoRA model that is to be quantised again, which would round the
    adapter away. Refuses a QLoRA adapter on an unquantised base, among the models that `options` name."""
    settings: Settings = {}
    for option in options:
        source = locate_model(config.model_named_by(option), option)
        quantises = option == "model.name" and trains and config.lora.quantize
        if not read_notes(source).four_bit_base or quantises == bool(source.adapter):
            continue
        if source.adapter:
            raise UserError(
                f"{option}: the adapter in {source.adapter} was trained on a 4-bit base, and would be another model on "
                "the unquantised one. Name the merged model (see docs/serving.md), or train on it with lora.quantize."
            )
        if not (adapter := Path(source.base, ADAPTER_FOLDER)).is_dir():
            raise UserError(
                f"model.name: {source.base} was merged from a QLoRA adapter, which lora.quantize would round away. "
                f"Give the path of its folder {ADAPTER_FOLDER}/ as model.name, or turn lora.quantize off."
            )
        settings["model.name"] = str(adapter)
    return settings


def saved_settings(config: Config, trains: bool) -> Settings:
    """What a model that rayrl saved brings along: the dtype that it needs and, for an evaluation only, the prompt
    options and stop strings of its run."""
    settings: Settings = {}
    source = locate_model(config.model)
    notes = read_notes(source)
    for option in PROMPT_OPTIONS:
        if (value := getattr(notes, option.partition(".")[2])) and not config.is_given(option):
            notice = notices.SAVED_OPTION_UNUSED if trains else notices.SAVED_OPTION_USED
            notice(option=option, value=json.dumps(value, ensure_ascii=False))
            settings |= {} if trains else {option: value}
    is_free = config.model.dtype == "auto" and not (trains and config.lora.quantize)
    if is_free and read_notes(source.without_adapter).needs_float32:
        notices.COMPUTES_IN_FLOAT32(model=source.base)
        settings["model.dtype"] = "float32"
    return settings
