"""What the transports have in common: buckets of weights, and the broadcast of them that gloo and NCCL both use."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch

from .client import EngineClient

NamedTensors = Iterator[tuple[str, torch.Tensor]]
Weights = list[tuple[str, torch.Tensor]]


def buckets(weights: Iterable[tuple[str, torch.Tensor]], num_bytes: int) -> Iterator[Weights]:
    """Groups consecutive tensors into buckets, each closed once it holds `num_bytes`."""
    bucket: Weights = []
    size = 0
    for name, tensor in weights:
        bucket.append((name, tensor))
        size += tensor.nbytes
        if size >= num_bytes:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket


def describe(bucket: Weights) -> dict[str, Any]:
    """Lists a bucket's contents, in the form of vLLM's update info."""
    return {
        "names": [name for name, _ in bucket],
        "dtype_names": [str(tensor.dtype).removeprefix("torch.") for _, tensor in bucket],
        "shapes": [list(tensor.shape) for _, tensor in bucket],
    }


class Channel(Protocol):
    def send(self, bucket: Weights, calls: list[Any]) -> None:
        """Broadcasts a bucket to the engines, which receive it in `calls`."""


class BroadcastSender:
    """Rank 0 broadcasts one bucket after another. The other ranks only help to gather them."""

    def __init__(
        self, client: EngineClient, open_channel: Callable[[], Channel], is_first_rank: bool, bucket_bytes: int
    ) -> None:
        self._client, self._open, self._is_first_rank = client, open_channel, is_first_rank
        self._bucket_bytes = bucket_bytes
        self._channel: Channel | None = None

    def send(self, weights: NamedTensors) -> None:
        try:
            if self._is_first_rank:
                self._broadcast(weights)
        finally:
            for _ in weights:  # after an engine's failure too, so that the ranks stay in step
                pass

    def _broadcast(self, weights: NamedTensors) -> None:
        client = self._client
        self._channel = self._channel or self._open()
        calls = client.begin("start_update")
        for bucket in buckets(weights, self._bucket_bytes):  # gathered while the engines load the one before
            client.wait(calls)
            calls = client.begin("receive", describe(bucket))
            self._channel.send(bucket, calls)
        client.wait(calls)
        client.call("finish_update")
