"""What a rollout actor needs of a generation engine."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from rayrl.config.cluster import RolloutConfig
from rayrl.config.data import DataConfig
from rayrl.config.model import ModelConfig
from rayrl.device import Device
from rayrl.records import RolloutRequest


@dataclass(frozen=True)
class EngineSpec:
    model: ModelConfig
    rollout: RolloutConfig  # with its engine and dtype resolved
    device: Device
    max_tokens: int  # of a prompt and its completion together
    lora_rank: int  # 0 if the engine gets no adapter
    transport: str  # of the weights: gloo, nccl or ipc
    deterministic: bool = False
    data: DataConfig = field(default_factory=DataConfig)  # for its chat template and processor


@dataclass(frozen=True)
class Generation:
    token_ids: list[int]
    logprobs: list[float]
    finished: bool  # by an EOS token or a stop string


@dataclass(frozen=True)
class Received:
    """What an engine made of a weight sync."""

    missing: list[str]  # the parameters that it left out
    checksums: list[dict[str, int]]  # by worker: of each tensor that was loaded


class Engine(Protocol):
    async def generate(self, request: RolloutRequest) -> list[Generation]:
        """Completion i is seeded with request.seed + i. Raises Refused. Cancelled, it frees the engine of the work."""

    async def token_logprobs(self, token_ids: list[int]) -> list[float]:
        """The plain log-probs of token_ids[1:]."""

    def check_alive(self) -> None:
        """Raises if the engine is known to have died. It asks nothing of it, so it suits one that is in a sync."""

    async def ping(self) -> None:
        """Returns if the engine is alive. By then `progress` has moved if it has written tokens."""

    async def pause(self) -> None:
        """Holds generation, and forgets whatever was cached from the present weights."""

    async def sleep(self) -> None:
        """While paused, gives up its GPU memory until it next gets weights or resumes."""

    async def resume(self) -> None: ...

    async def join_broadcast(self, info: dict[str, Any]) -> None: ...

    async def start_update(self) -> None: ...

    async def receive(self, info: dict[str, Any]) -> None:
        """Takes one bucket of weights from the broadcast."""

    async def finish_update(self) -> Received: ...

    async def load_adapter(self, folder: Path) -> None: ...
