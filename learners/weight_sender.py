"""Sends the learners' weights to the engines: by gloo, by NCCL, or as CUDA handles when they share GPUs.

A sender's `send` is called on every rank, since producing the tensors is a collective.
"""

import socket
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray
import torch

from rayrl.process.rendezvous import Rendezvous
from rayrl.sync.broadcast import Weights, buckets, describe
from rayrl.sync.gloo import GlooChannel

from . import mesh

NamedTensors = Iterator[tuple[str, torch.Tensor]]


class EngineClient:
    """Calls all rollout actors at once, with a deadline. vLLM's own client has none, and gives every engine
    the same ranks."""

    def __init__(self, engines: Sequence[Any], workers_per_engine: int, timeout: float) -> None:
        self._engines, self._workers_per_engine, self.timeout = engines, workers_per_engine, timeout
        self._failures: dict[Any, Exception] = {}  # by engine
        self.world_size = 1 + len(engines) * workers_per_engine

    def begin_join(self, info: dict[str, Any]) -> list[Any]:
        return [
            engine.join_broadcast.remote(
                {**info, "world_size": self.world_size, "rank_offset": 1 + i * self._workers_per_engine}
            )
            for i, engine in enumerate(self._engines)
        ]

    def begin(self, method: str, *args: Any) -> list[Any]:
        return [getattr(engine, method).remote(*args) for engine in self._engines]

    def wait(self, calls: list[Any]) -> None:
        ray.get(calls, timeout=self.timeout)

    def call(self, method: str, *args: Any) -> None:
        """For a call that is no collective. An engine that fails it is left out from then on, and the others go on."""
        calls = {one: getattr(one, method).remote(*args) for one in self._engines if one not in self._failures}
        ray.wait(list(calls.values()), num_returns=len(calls), timeout=self.timeout)
        for engine, call in calls.items():
            try:
                ray.get(call, timeout=0)
            except ray.exceptions.RayError as error:
                self._failures[engine] = error

    def raise_if_any_failed(self) -> None:
        for error in self._failures.values():
            raise error


class BroadcastSender:
    """Rank 0 broadcasts one bucket after another. The other ranks only help to gather them."""

    def __init__(self, transport: str, client: EngineClient, address: str, bucket_bytes: int) -> None:
        self._transport, self._client, self._address, self._bucket_bytes = transport, client, address, bucket_bytes
        self._channel: GlooChannel | NcclChannel | None = None

    def send(self, weights: NamedTensors) -> None:
        try:
            if mesh.rank() == 0:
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
            if isinstance(self._channel, NcclChannel):
                self._channel.abort_on_failure(client, calls)
            self._channel.send(bucket)
        client.wait(calls)
        client.call("finish_update")

    def _open(self) -> "GlooChannel | NcclChannel":
        client = self._client
        if self._transport == "nccl":
            return NcclChannel(client, self._address, self._bucket_bytes)
        self._rendezvous = Rendezvous(self._address)
        calls = client.begin_join({"url": self._rendezvous.url, "timeout": client.timeout})
        channel = GlooChannel(self._rendezvous.url, 0, client.world_size, client.timeout)
        client.wait(calls)
        return channel


class NcclChannel:
    """The sending end of vLLM's NCCL engine, in its packed mode."""

    def __init__(self, client: EngineClient, address: str, bucket_bytes: int) -> None:
        from vllm.distributed.weight_transfer.nccl_common import trainer_init

        self._bucket_bytes = bucket_bytes
        with socket.create_server((address, 0)) as probe:
            rendezvous = {"master_address": address, "master_port": probe.getsockname()[1]}
        calls = client.begin_join({**rendezvous, "packed": True, "packed_buffer_size_bytes": bucket_bytes})
        stream = torch.cuda.current_stream()
        self._group = trainer_init({**rendezvous, "world_size": client.world_size})
        torch.cuda.set_stream(stream)  # vLLM has switched to one of its own, and ZeRO-3 counts on the default
        self._abort = weakref.finalize(self, self._group.destroy)
        client.wait(calls)

    def abort_on_failure(self, client: EngineClient, calls: list[Any]) -> None:
        """NCCL would wait for ever for an engine that has died. Freed, the sender then meets the calls' error."""

        def watch() -> None:
            try:
                client.wait(calls)
            except Exception:
                self._abort()

        threading.Thread(target=watch, daemon=True).start()

    def send(self, bucket: Weights) -> None:
        from vllm.distributed.weight_transfer.packed_tensor import packed_nccl_broadcast_producer

        torch.cuda.current_stream().synchronize()  # the producer reads the tensors on streams of its own
        packed_nccl_broadcast_producer(
            iterator=iter(bucket),
            group=self._group,
            src=0,
            post_iter_func=lambda item: item[1],
            buffer_size_bytes=self._bucket_bytes,
        )


class IpcSender:
    """Each rank lends a bucket to the engine worker on its own GPU."""

    def __init__(self, client: EngineClient, bucket_bytes: int) -> None:
        self._client, self._bucket_bytes = client, bucket_bytes

    def send(self, weights: NamedTensors) -> None:
        from torch.multiprocessing.reductions import reduce_tensor

        client = self._client
        gpu = str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)
        lent: list[list[torch.Tensor]] = []
        _on_first_rank(client.call, "join_broadcast", {"packed": False})
        _on_first_rank(client.call, "start_update")
        for bucket in buckets(weights, self._bucket_bytes):
            # vLLM keeps a view of each tensor until its layer is whole, which may be a bucket later.
            lent = [*lent[-1:], [tensor.detach().contiguous() for _, tensor in bucket]]
            torch.cuda.synchronize()
            handles = mesh.from_all_ranks((gpu, [reduce_tensor(tensor)[1] for tensor in lent[-1]]))
            by_gpu = [{name: own[i] for name, own in handles} for i in range(len(bucket))]
            _on_first_rank(client.call, "receive", {**describe(bucket), "ipc_handles": by_gpu})
        _on_first_rank(client.call, "finish_update")
        torch.cuda.ipc_collect()


def _on_first_rank(call: Callable[..., None], *args: Any) -> None:
    """The other ranks wait for the call."""
    mesh.on_first_rank(lambda: call(*args))
