"""The transport on gloo: for vLLM on a CPU, and for the transformers engine anywhere."""

import math
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from rayrl.process.rendezvous import Rendezvous, join

from .broadcast import Weights
from .client import EngineClient


class GlooChannel:
    """A process group of its own, beside those of DeepSpeed and vLLM. Rank 0 sends."""

    def __init__(self, url: str, rank: int, world_size: int, timeout: float) -> None:
        self._group: Any = dist.ProcessGroupGloo(join(url, timeout), rank, world_size, timedelta(seconds=timeout))

    def send(self, bucket: Weights) -> None:
        self._broadcast([tensor.detach().cpu().contiguous().view(-1) for _, tensor in bucket])

    def receive(self, names: list[str], dtype_names: list[str], shapes: list[list[int]]) -> Weights:
        flat = [
            torch.empty(math.prod(shape), dtype=getattr(torch, dtype))
            for dtype, shape in zip(dtype_names, shapes, strict=True)
        ]
        self._broadcast(flat)
        return [(name, tensor.view(shape)) for name, tensor, shape in zip(names, flat, shapes, strict=True)]

    def _broadcast(self, tensors: list[torch.Tensor]) -> None:
        for work in [self._group.broadcast(tensor, 0) for tensor in tensors]:
            work.wait()


class GlooSendingChannel:
    """Opens a GlooChannel as its rank 0, and has the engines join it."""

    def __init__(self, client: EngineClient, address: str) -> None:
        self._rendezvous = Rendezvous(address)
        calls = client.begin_join({"url": self._rendezvous.url, "timeout": client.timeout})
        self._channel = GlooChannel(self._rendezvous.url, 0, client.world_size, client.timeout)
        client.wait(calls)

    def send(self, bucket: Weights, calls: list[Any]) -> None:
        self._channel.send(bucket)
