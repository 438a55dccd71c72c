"""The receiving end of the gloo transport in vLLM's workers, which on a CPU have none of their own."""

from dataclasses import dataclass

from vllm.distributed.weight_transfer.base import WeightTransferInitInfo
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine, NCCLWeightTransferUpdateInfo

from rayrl.vllm_workarounds import repack_after_update

from .gloo import GlooChannel


@dataclass
class GlooInitInfo(WeightTransferInitInfo):
    url: str
    rank_offset: int
    world_size: int
    timeout: float


class GlooWeightTransferEngine(NCCLWeightTransferEngine):
    """The NCCL engine with another channel. It inherits the steps that repack layers around an update."""

    init_info_cls = GlooInitInfo
    update_info_cls = NCCLWeightTransferUpdateInfo
    _channel: GlooChannel | None = None

    def init_transfer_engine(self, info: GlooInitInfo) -> None:
        self._channel = GlooChannel(
            info.url, info.rank_offset + self.parallel_config.rank, info.world_size, info.timeout
        )

    def receive_weights(self, info: NCCLWeightTransferUpdateInfo) -> None:
        assert self._channel is not None
        self.model.load_weights(self._channel.receive(info.names, info.dtype_names, info.shapes))

    def finish_weight_update(self) -> None:
        super().finish_weight_update()
        repack_after_update(self.model, getattr(self.model_config.hf_text_config, "tie_word_embeddings", False))

    def shutdown(self) -> None:
        self._channel = None
