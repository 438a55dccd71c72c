"""The transport on NCCL: for vLLM on GPUs of its own. vLLM has the receiving end."""

import socket
import threading
import weakref
from typing import Any

import torch

from .broadcast import Weights
from .client import EngineClient


class NcclChannel:
    """The sending end of vLLM's NCCL engine, in its packed mode."""

    def __init__(self, client: EngineClient, address: str, bucket_bytes: int) -> None:
        from vllm.distributed.weight_transfer.nccl_common import trainer_init

        self._client, self._bucket_bytes = client, bucket_bytes
        with socket.create_server((address, 0)) as listener:
            rendezvous = {"master_address": address, "master_port": listener.getsockname()[1]}
        calls = client.begin_join({**rendezvous, "packed": True, "packed_buffer_size_bytes": bucket_bytes})
        stream = torch.cuda.current_stream()
        self._group = trainer_init({**rendezvous, "world_size": client.world_size})
        torch.cuda.set_stream(stream)  # vLLM has switched to one of its own, and ZeRO-3 counts on the default
        self._abort = weakref.finalize(self, self._group.destroy)
        client.wait(calls)

    def send(self, bucket: Weights, calls: list[Any]) -> None:
        from vllm.distributed.weight_transfer.packed_tensor import packed_nccl_broadcast_producer

        self._abort_on_failure(calls)
        torch.cuda.current_stream().synchronize()  # the producer reads the tensors on streams of its own
        packed_nccl_broadcast_producer(
            iterator=iter(bucket),
            group=self._group,
            src=0,
            post_iter_func=lambda item: item[1],
            buffer_size_bytes=self._bucket_bytes,
        )

    def _abort_on_failure(self, calls: list[Any]) -> None:
        """Destroys the group if one of the calls fails, since NCCL would wait for ever for an engine that has died."""

        def watch() -> None:
            try:
                self._client.wait(calls)
            except Exception:
                self._abort()

        threading.Thread(target=watch, daemon=True).start()
