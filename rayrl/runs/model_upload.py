"""Puts a model into an object store, where a folder cannot be replaced in one step."""

import json
import secrets
from collections.abc import Callable
from pathlib import Path

from rayrl import storage
from rayrl.models.source import ADAPTER_CONFIG

INDEX = "model.safetensors.index.json"
WEIGHTS = ("model.safetensors", "adapter_model.safetensors", INDEX)  # the first that is there is loaded
CONFIGS = (ADAPTER_CONFIG, "config.json")


def upload_model(folder: Path, target: Path, on_progress: Callable[[], None] = lambda: None) -> None:
    """Uploads a model so that at every moment `target` loads as the model that it held, or as this one.

    One file decides which: the weights if they are one file, and else the index, whose shards then get new names.
    A first model does not load until its config is there.
    """
    old, files = storage.files_in(target), storage.files_in(folder)
    if INDEX in files and old:
        index, mark = json.loads(files[INDEX].read_bytes()), secrets.token_hex(4)
        names = {name: name.replace(".safetensors", f"-{mark}.safetensors") for name in index["weight_map"].values()}
        index["weight_map"] = {tensor: names[name] for tensor, name in index["weight_map"].items()}
        files[INDEX].write_text(json.dumps(index, indent=2))
        files = {names.get(name, name): file for name, file in files.items()}
    last = (*WEIGHTS, *CONFIGS)
    for name in sorted(files, key=lambda name: last.index(name) if name in last else -1):
        storage.copy(files[name], target / name, on_progress)
    for name in sorted(old.keys() - files.keys(), key=lambda name: name not in last):
        storage.remove(old[name])
