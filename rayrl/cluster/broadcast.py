"""What both ends of a weight broadcast agree on, and the gloo channel between them."""

import ipaddress
import math
import socket
import tempfile
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

Weights = list[tuple[str, torch.Tensor]]


def buckets(weights: Iterable[tuple[str, torch.Tensor]], num_bytes: int) -> Iterator[Weights]:
    """Consecutive tensors, until they fill `num_bytes`."""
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
    """A bucket's contents, in the form of vLLM's update info."""
    return {
        "names": [name for name, _ in bucket],
        "dtype_names": [str(tensor.dtype).removeprefix("torch.") for _, tensor in bucket],
        "shapes": [list(tensor.shape) for _, tensor in bucket],
    }


class Rendezvous:
    """Where the members of a process group find each other. They reach it by `join(url)`, while this object lives.

    torch's own TCP store listens on every interface, and asks DNS for the name of each client. So this one is
    bound to one address, and on a single machine it is a file.
    """

    def __init__(self, address: str) -> None:
        ip = ipaddress.ip_address(address)
        if ip.is_loopback:
            self._folder = tempfile.TemporaryDirectory(prefix="rayrl-rendezvous-")
            self.url = f"file://{self._folder.name}/store"
            return
        listener = socket.create_server((address, 0), family=socket.AF_INET6 if ip.version == 6 else socket.AF_INET)
        port = listener.getsockname()[1]
        self._server = dist.TCPStore(address, port, is_master=True, master_listen_fd=listener.detach())
        self.url = f"tcp://{address}:{port}"


def join(url: str, timeout: float) -> dist.Store:
    if url.startswith("file://"):
        store = dist.FileStore(url.removeprefix("file://"))
        store.set_timeout(timedelta(seconds=timeout))
        return store
    address, _, port = url.removeprefix("tcp://").rpartition(":")
    return dist.TCPStore(address, int(port), timeout=timedelta(seconds=timeout))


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
