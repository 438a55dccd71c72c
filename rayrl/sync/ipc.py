"""The transport by CUDA handles: for vLLM on the learners' GPUs. vLLM has the receiving end."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch

from .broadcast import NamedTensors, buckets, describe
from .client import EngineClient

T = TypeVar("T")


class Ranks(Protocol):
    """What a sync needs of `learners.mesh`."""

    def rank(self) -> int: ...

    def from_all_ranks(self, value: T) -> list[T]: ...

    def on_first_rank(self, action: Callable[[], object]) -> None: ...


class IpcSender:
    """Each rank lends a bucket to the engine worker on its own GPU."""

    def __init__(self, client: EngineClient, ranks: Ranks, bucket_bytes: int) -> None:
        self._client, self._ranks, self._bucket_bytes = client, ranks, bucket_bytes

    def send(self, weights: NamedTensors) -> None:
        from torch.multiprocessing.reductions import reduce_tensor

        gpu = str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)
        lent: list[list[torch.Tensor]] = []
        self._call("join_broadcast", {"packed": False})
        self._call("start_update")
        for bucket in buckets(weights, self._bucket_bytes):
            # vLLM keeps a view of each tensor until its layer is whole, which may be a bucket later.
            lent = [*lent[-1:], [tensor.detach().contiguous() for _, tensor in bucket]]
            torch.cuda.synchronize()
            handles = self._ranks.from_all_ranks((gpu, [reduce_tensor(tensor)[1] for tensor in lent[-1]]))
            by_gpu = [{name: own[i] for name, own in handles} for i in range(len(bucket))]
            self._call("receive", {**describe(bucket), "ipc_handles": by_gpu})
        self._call("finish_update")
        torch.cuda.ipc_collect()

    def _call(self, method: str, *args: Any) -> None:
        """Calls the engines from rank 0, while the other ranks wait."""
        self._ranks.on_first_rank(lambda: self._client.call(method, *args))
