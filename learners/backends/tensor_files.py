"""The tensor files of a checkpoint. A rank writes the pieces it owns, by parameter name, and reads those it needs."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from rayrl.cluster import progress
from rayrl.errors import UserError

from .. import mesh

INDEX = "learner.json"


@dataclass(frozen=True)
class Piece:
    """This rank's part of a flattened trainable parameter, as views of the optimizer's own memory."""

    start: int
    tensors: dict[str, Tensor]  # "weight" and each moment, all float32 [n]

    @property
    def stop(self) -> int:
        return self.start + len(self.tensors["weight"])


def save_state(
    folder: Path,
    pieces: dict[str, Piece],
    shapes: dict[str, list[int]],
    optimizer: str,
    step: int,
    device: torch.device,
) -> dict[str, str]:
    rank = mesh.rank()
    tensors = {f"{kind}/{name}": tensor for name, piece in pieces.items() for kind, tensor in piece.tensors.items()}
    tensors["random/cpu"] = torch.get_rng_state()
    if device.type == "cuda":
        tensors["random/cuda"] = torch.cuda.get_rng_state(device)
    starts = json.dumps({name: piece.start for name, piece in pieces.items()})
    files = [f"learner-{i:05}.safetensors" for i in range(mesh.size())]

    digest = hashlib.sha256()

    def write() -> None:
        with (folder / files[rank]).open("wb") as file:
            for part in _as_safetensors(tensors, {"starts": starts}):
                file.write(part)
                digest.update(part)
                progress.advance()
            file.flush()
            os.fsync(file.fileno())  # on a network file system, only the writer can
        if rank == 0:
            (folder / INDEX).write_text(
                json.dumps({"optimizer": optimizer, "step": step, "files": files, "shapes": shapes})
            )

    mesh.on_all_ranks(write)
    return {files[rank]: digest.hexdigest()}


def _as_safetensors(tensors: dict[str, Tensor], metadata: dict[str, str]) -> Iterator[bytes | memoryview]:
    """A tensor at a time. The library gives either a file, which hashing would read again, or a copy of them all."""
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name, tensor in tensors.items():
        kind = {torch.float32: "F32", torch.uint8: "U8"}[tensor.dtype]
        header[name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": [end, end := end + tensor.nbytes]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for tensor in tensors.values():
        yield tensor.detach().cpu().numpy().data


def load_state(
    folder: Path, pieces: dict[str, Piece], shapes: dict[str, list[int]], optimizer: str, device: torch.device
) -> int:
    """Fills `pieces`, and returns the number of updates that the optimizer had made."""
    index = {}

    def read() -> None:
        index.update(json.loads((folder / INDEX).read_text()))
        if index["optimizer"] != optimizer:
            raise UserError(f"{folder} was trained with optim.name {index['optimizer']}, not {optimizer}.")
        for name in index["shapes"] | shapes:
            if (saved := index["shapes"].get(name)) != (ours := shapes.get(name)):
                raise UserError(
                    f"{folder} is of another model or other lora options: "
                    f"{name} is {saved or 'not trained'} there and {ours or 'not trained'} here."
                )
        with ExitStack() as stack:
            files = [stack.enter_context(safe_open(folder / name, "pt")) for name in index["files"]]
            starts = [json.loads(file.metadata()["starts"]) for file in files]
            for name, piece in pieces.items():
                sources = [(file, start[name]) for file, start in zip(files, starts, strict=True) if name in start]
                if sum(_copy_overlap(file, start, name, piece) for file, start in sources) != piece.stop - piece.start:
                    raise OSError(f"{folder} lacks part of {name}")
                progress.advance()
            own = files[mesh.rank() % len(files)]
            torch.set_rng_state(own.get_tensor("random/cpu"))
            if device.type == "cuda" and "random/cuda" in own.keys():  # noqa: SIM118 (not a dict)
                torch.cuda.set_rng_state(own.get_tensor("random/cuda"), device)

    mesh.on_all_ranks(read)
    return index["step"]


def _copy_overlap(file: safe_open, start: int, name: str, piece: Piece) -> int:
    """Copies what a saved piece that begins at `start` shares with `piece`, and returns its length."""
    low = max(start, piece.start)
    high = min(start + file.get_slice(f"weight/{name}").get_shape()[0], piece.stop)
    if low >= high:
        return 0
    for kind, tensor in piece.tensors.items():
        tensor[low - piece.start : high - piece.start] = file.get_slice(f"{kind}/{name}")[low - start : high - start]
    return high - low
