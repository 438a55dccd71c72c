"""The learner actor: one rank of the learner, and its way to the engines.

torch is imported in `start`, so that the controller can import this module without it.
"""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from rayrl import notices
from rayrl.algorithms.objective import Objective
from rayrl.algorithms.sharding import Shard
from rayrl.cluster.gpus import check_gpus, local_gpus
from rayrl.config import Config
from rayrl.device import Device
from rayrl.imports import quick_imports
from rayrl.process.actor_process import ActorProcess, Heartbeat
from rayrl.metrics import MetricAccumulator
from rayrl.records import Key, Metrics, StepSettings, Tokens
from rayrl.storage import is_url

CANARY_TOKENS = 48


@dataclass(frozen=True)
class LearnerSpec:
    config: Config  # with its dtypes resolved
    objective: Objective
    device: Device
    world_size: int
    transport: str  # of the weights: gloo, nccl or ipc
    shares_gpu: bool  # with an engine


class LearnerActor(ActorProcess):
    def __init__(self, name: str, spec: LearnerSpec, rank: int, logs_dir: Path | None) -> None:
        super().__init__(name, logs_dir)
        self._spec, self._rank = spec, rank
        self._canary: list[int] = []
        self._base_sent = False
        # Of what engines should hold, taken as it is sent. None once the learner's own has changed.
        self._weight_checksums: dict[str, int] | None = None
        self._adapter_checksums: dict[str, int] | None = None

    @ray.method(concurrency_group="health")
    def ping(self) -> Heartbeat:
        """Runs on a thread of its own, so it answers during a step."""
        return self._report()

    @ray.method(concurrency_group="health")
    def abandon(self) -> None:
        self._learner.abandon()

    def locate(self) -> list[str]:
        """Checks that the node can see the run's folder and has a GPU that will do, and returns that GPU."""
        self._prepare()
        if self._spec.device.kind == "cuda":
            check_gpus(local_gpus(f"The node {self._address}"), {"model.dtype": self._spec.config.model.dtype})
        return [str(gpu) for gpu in ray.get_gpu_ids()]

    def open_rendezvous(self) -> str:
        with quick_imports():
            from rayrl.process.rendezvous import Rendezvous

        self._rendezvous = Rendezvous(self._address)
        return self._rendezvous.url

    def start(self, rendezvous: str) -> int:
        """Returns how many ranks share each sequence."""
        with quick_imports(for_good=True):
            import torch.distributed as dist

            from rayrl.process.rendezvous import join

            from .learner import Learner
            from .mesh import COLLECTIVE_TIMEOUT

        spec, timeout = self._spec, self._spec.config.cluster.timeout
        # Ray shows each actor its own GPU alone, so that one is always number 0.
        os.environ.update(RANK=str(self._rank), WORLD_SIZE=str(spec.world_size), LOCAL_RANK="0")
        dist.init_process_group(
            spec.device.collective,
            store=join(rendezvous, timeout),
            rank=self._rank,
            world_size=spec.world_size,
            timeout=COLLECTIVE_TIMEOUT,
        )
        self._learner = Learner(spec.config, spec.objective, spec.device)
        self._release_gpu_memory()
        for notice in self._learner.notices:
            notices.relayed()(message=notice)
        return self._learner.sequence_ranks.size

    def load_batch(self, number: int, in_use: list[int], shard: Shard, *parts: Tokens) -> None:
        tokens = {key: value for part in parts for key, value in part.items()}
        self._learner.load_batch(number, in_use, shard, tokens)
        if tokens:
            (prompt, completion), slot = tokens[min(tokens)], self._learner.vision and self._learner.vision.token_id
            self._canary = [id for id in [*prompt.token_ids, *completion.token_ids.tolist()] if id != slot]

    def forward(self, *arguments: Any) -> MetricAccumulator:
        return self._learner.forward(*arguments)

    def fetch(self, *arguments: Any) -> tuple[dict[Key, Any], MetricAccumulator]:
        return self._learner.fetch(*arguments)

    def forward_backward(self, settings: StepSettings, *arguments: Any) -> tuple[Metrics, MetricAccumulator]:
        if not settings.updated:
            self._show("training", settings.step)
        return self._learner.forward_backward(settings, *arguments)

    def before_optim_step(self, *arguments: Any) -> MetricAccumulator:
        return self._learner.before_optim_step(*arguments)

    def optim_step(self, settings: StepSettings, lr: float) -> Metrics:
        self._forget_checksums()
        norms = self._learner.optim_step(lr)
        if not settings.updated:
            self._show("updated", settings.step + 1)
        return norms

    def evaluate(self, shard: Shard, tokens: Tokens) -> MetricAccumulator:
        return self._learner.evaluate(shard, tokens)

    def connect(self, engines: Sequence[Any]) -> None:
        """Later syncs go to these rollout actors."""
        from .weight_sender import BroadcastSender, EngineClient, IpcSender

        config, transport, size = self._spec.config, self._spec.transport, self._spec.device.bucket_bytes
        client = self._client = EngineClient(engines, config.rollout.tensor_parallel, config.cluster.sync_timeout)
        self._sender = (
            IpcSender(client, size) if transport == "ipc" else BroadcastSender(transport, client, self._address, size)
        )
        self._base_sent = False

    def send_weights(self) -> None:
        has_adapter = self._spec.config.lora.rank > 0
        if not has_adapter or (self._learner.backend.base_differs and not self._base_sent):
            self._sender.send(self._weights())
            self._base_sent = True
        if has_adapter:
            adapter = self._adapter()
            if self._rank == 0:
                self._client.call("load_adapter", ray.put(adapter))
        self._release_gpu_memory()
        self._client.raise_if_any_failed()

    def checksums(self) -> dict[str, int]:
        """On rank 0, those of the present weights and adapter, whether or not they were sent."""
        has_adapter = self._spec.config.lora.rank > 0
        if self._weight_checksums is None and (not has_adapter or self._learner.backend.base_differs):
            for _ in self._weights():
                pass
        if self._adapter_checksums is None and has_adapter:
            self._adapter()
        return (self._weight_checksums or {}) | (self._adapter_checksums or {})

    def canary(self) -> tuple[list[int], list[float]]:
        """Tokens and their log-probs, for engines to agree with. What was just trained on shows old weights best."""
        if not self._canary:
            from rayrl.models.source import load_tokenizer

            text = "The quick brown fox jumps over the lazy dog. One, two, three, four, five, six, seven."
            self._canary = load_tokenizer(self._spec.config.model).encode(text)
        config = self._spec.config
        length = min(CANARY_TOKENS, config.longest_prompt + config.sampling.max_new_tokens - 1)
        # The first token stays: many models give erratic log-probs without their BOS.
        tokens = self._canary[:1] + self._canary[1:][1 - length :]
        return tokens, self._learner.token_logprobs(tokens)

    def save(self, folder: Path) -> dict[str, str]:
        self._show("saving")
        checksums = self._learner.save(folder)
        self._show("waiting")
        return checksums

    def load(self, folder: Path) -> None:
        self._forget_checksums()
        self._learner.load(folder)

    def export(self, folder: Path) -> None:
        from rayrl.process import progress
        from rayrl.runs.model_upload import upload_model

        from . import mesh

        if not is_url(folder):
            return self._learner.backend.export(folder)
        with tempfile.TemporaryDirectory(prefix="rayrl-export-") as own:  # only rank 0 writes there
            self._learner.backend.export(Path(own))
            mesh.on_first_rank(lambda: upload_model(Path(own), folder, progress.advance))

    def _weights(self) -> Iterator[tuple[str, Any]]:
        """In the engines' type, so that an update too small to change them there changes no checksum."""
        import torch

        from rayrl.sync.checksums import WeightChecksums

        checksums = WeightChecksums()
        weights = self._learner.backend.weights(getattr(torch, self._spec.config.rollout.dtype))
        yield from checksums.passing(weights) if self._rank == 0 else weights
        self._weight_checksums = checksums.result()

    def _adapter(self) -> dict[str, bytes]:
        from rayrl.sync.adapter import adapter_checksums

        files = self._learner.backend.adapter()
        self._adapter_checksums = adapter_checksums(files)
        return files

    def _forget_checksums(self) -> None:
        self._adapter_checksums = None
        if not self._spec.config.lora.rank:  # under an adapter the weights are frozen
            self._weight_checksums = None

    def _release_gpu_memory(self) -> None:
        if self._spec.shares_gpu:
            import torch

            torch.cuda.empty_cache()
