"""The transport of a LoRA adapter: its files go through Ray's store to a folder on each engine's node."""

import zlib
from collections.abc import Mapping
from pathlib import Path

import ray

from .client import EngineClient


def send_adapter(client: EngineClient, files: Mapping[str, bytes]) -> None:
    client.call("load_adapter", ray.put(files))


def write_adapter(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).unlink(missing_ok=True)  # the old adapter's tensors may be mapped from this file
        (folder / name).write_bytes(content)


def adapter_checksums(files: Mapping[str, bytes]) -> dict[str, int]:
    return {name: zlib.crc32(content) for name, content in files.items()}
