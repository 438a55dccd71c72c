"""Identifies the weights that a run's model names stand for, so that all its actors, and a resume, load the same."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rayrl.config import Config
from rayrl.errors import UserError

from .source import ADAPTER_CONFIG, hub_commit, locate_model

BASE_OF = "the base of "
FILES = ("*.safetensors", "*model*.bin", "config.json", ADAPTER_CONFIG, "tokenizer*", "*.jinja")
WHOLE_BYTES = 32 << 20  # a longer file is sampled
PIECE_BYTES = 16 << 10
NUM_PIECES = 256  # spread evenly over a file


def fingerprints(config: Config, options: Iterable[str]) -> dict[str, str]:
    """Identifies the model that each option names, and an adapter's base:
    as `ID@COMMIT` on the Hub, else as `files:DIGEST`."""
    found = {}
    for option in options:
        model = config.model_named_by(option)
        source = locate_model(model, option)
        revision = source.hub_kwargs["revision"]
        if source.adapter:
            found[option] = _fingerprint(model.name, model.revision_of(model.name, model.revision), ADAPTER_CONFIG)
        found[BASE_OF * bool(source.adapter) + option] = _fingerprint(source.base, revision, "config.json")
    return found


def pinned(config: Config, found: Mapping[str, str]) -> Config:
    """Returns the config whose models on the Hub load the commits that these fingerprints name."""
    for key, fingerprint in found.items():
        repo, is_on_hub, commit = fingerprint.partition("@")
        if is_on_hub:
            section, field = key.removeprefix(BASE_OF).split(".")
            config = config.model_copy(update={section: getattr(config, section).with_commits(field, {repo: commit})})
    return config


def changed(earlier: Mapping[str, str], found: Mapping[str, str]) -> list[str]:
    return [key for key in found if earlier.get(key, found[key]) != found[key]]


def _fingerprint(name: str, revision: str | None, config_file: str) -> str:
    folder = Path(name).expanduser()
    if not folder.is_dir():
        return f"{name}@{hub_commit(name, revision, config_file)}"
    files = sorted({file for pattern in FILES for file in folder.glob(pattern) if file.is_file()})
    try:
        with ThreadPoolExecutor(16) as threads:
            return "files:" + hashlib.sha256(b"".join(threads.map(_digest, files))).hexdigest()[:32]
    except OSError as error:
        raise UserError(f"The model in {folder} cannot be read: {error}") from None


def _digest(path: Path) -> bytes:
    if path.name == ADAPTER_CONFIG:  # its base may move
        settings = json.loads(path.read_bytes()) | {"base_model_name_or_path": None}
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).digest()
    size = path.stat().st_size
    if size <= WHOLE_BYTES:
        return hashlib.sha256(path.read_bytes()).digest()
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in sorted({*range(0, size, size // NUM_PIECES), *_tensor_middles(path, size)}):
            digest.update(os.pread(file.fileno(), PIECE_BYTES, start))
    return digest.digest()


def _tensor_middles(path: Path, size: int) -> list[int]:
    """Returns where to read so that no tensor of a safetensors file is missed, however small."""
    with path.open("rb") as file:
        data_start = 8 + int.from_bytes(file.read(8), "little")
        if path.suffix != ".safetensors" or data_start > min(size, 100 << 20):  # the format's limit
            return []
        try:
            header = json.loads(file.read(data_start - 8))
        except ValueError:  # whoever loads the file says what is wrong with it
            return []
    spans = (entry["data_offsets"] for name, entry in header.items() if name != "__metadata__")
    return [data_start + max(start, (start + stop - PIECE_BYTES) // 2) for start, stop in spans]
