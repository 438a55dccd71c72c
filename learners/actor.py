"""The learner actor: one rank of the learner, and its way to the engines.

torch is imported in `start`, so that the controller can import this module without it.
"""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray

from rayrl.actor_process import ActorProcess, LogLines
from rayrl.config import Config
from rayrl.device import Device
from rayrl.gpus import check_gpus, local_gpus
from rayrl.parcels import Parcel, Slot, unpack
from rayrl.records import Metrics, ScoredGroup, StepPlan, TrainBatch

PROBE_TOKENS = 48


@dataclass(frozen=True)
class LearnerSpec:
    config: Config  # with its dtypes resolved
    device: Device
    world_size: int
    transport: str  # of the weights: gloo, nccl or ipc
    shares_gpu: bool  # with an engine
    advantage: Callable[..., Any] | None = None
    loss: Callable[..., Any] | None = None


class LearnerActor:
    def __init__(self, name: str, spec: LearnerSpec, rank: int, logs_dir: Path | None) -> None:
        self._name, self._spec, self._rank = name, spec, rank
        self._process = ActorProcess(name, logs_dir)
        self._probe: list[int] = []
        self._base_sent = False
        # Of what engines should hold, taken as it is sent. None once the learner's own has changed.
        self._weight_checksums: dict[str, int] | None = None
        self._adapter_checksums: dict[str, int] | None = None

    def __repr__(self) -> str:
        return self._name

    @ray.method(concurrency_group="health")
    def ping(self) -> LogLines:
        """Runs on a thread of its own, so it answers during a step."""
        return self._process.report()

    def locate(self) -> list[str]:
        """Checks that the node can see the run's folder and has a GPU that will do, and returns that GPU."""
        self._process.prepare()
        if self._spec.device.kind == "cuda":
            check_gpus(local_gpus(f"The node {self._process.address}"), {"model.dtype": self._spec.config.model.dtype})
        return [str(gpu) for gpu in ray.get_gpu_ids()]

    def open_rendezvous(self) -> str:
        from rayrl.broadcast import Rendezvous

        self._rendezvous = Rendezvous(self._process.address)
        return self._rendezvous.url

    def start(self, rendezvous: str) -> None:
        import torch.distributed as dist

        from rayrl.broadcast import join

        from .learner import Learner

        spec, timeout = self._spec, self._spec.config.cluster.timeout
        # Ray shows each actor its own GPU alone, so that one is always number 0.
        os.environ.update(RANK=str(self._rank), WORLD_SIZE=str(spec.world_size), LOCAL_RANK="0")
        dist.init_process_group(
            spec.device.collective,
            store=join(rendezvous, timeout),
            rank=self._rank,
            world_size=spec.world_size,
            timeout=timedelta(seconds=timeout),
        )
        self._learner = Learner(spec.config, spec.device, advantage=spec.advantage, loss=spec.loss)
        self._release_gpu_memory()
        for notice in self._learner.notices:
            logging.getLogger("rayrl").warning(notice)

    def train(self, plan: StepPlan, batch: Sequence[Slot | ScoredGroup], *parcels: Parcel) -> Metrics:
        self._process.show("training", plan.version)
        self._forget_checksums()
        groups = tuple(unpack(batch, parcels))
        metrics = self._learner.train(TrainBatch(plan, groups))
        self._probe = [*groups[0].prompt.token_ids, *groups[0].completions[0].token_ids.tolist()]
        self._process.show("waiting", plan.version + 1)
        self._release_gpu_memory()
        return metrics

    def evaluate(self, *groups: ScoredGroup) -> tuple[Metrics, Metrics]:
        return self._learner.evaluate(groups)

    def connect(self, engines: Sequence[Any]) -> None:
        """Later syncs go to these rollout actors."""
        from .weight_sender import EngineClient, create_sender

        config = self._spec.config
        self._client = EngineClient(engines, config.rollout.tensor_parallel, config.cluster.sync_timeout)
        self._sender = create_sender(
            self._spec.transport, self._client, self._process.address, self._spec.device.bucket_bytes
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
                self._client.wait(self._client.begin("load_adapter", ray.put(adapter)))
        self._release_gpu_memory()

    def checksums(self) -> dict[str, int]:
        """On rank 0, those of the present weights and adapter, whether or not they were sent."""
        has_adapter = self._spec.config.lora.rank > 0
        if self._weight_checksums is None and (not has_adapter or self._learner.backend.base_differs):
            for _ in self._weights():
                pass
        if self._adapter_checksums is None and has_adapter:
            self._adapter()
        return (self._weight_checksums or {}) | (self._adapter_checksums or {})

    def probe(self) -> tuple[list[int], list[float]]:
        """Tokens and their log-probs, for engines to agree with. What was just trained on shows old weights best."""
        if not self._probe:
            from rayrl.model_source import load_tokenizer

            text = "The quick brown fox jumps over the lazy dog. One, two, three, four, five, six, seven."
            self._probe = load_tokenizer(self._spec.config.model).encode(text)
        config = self._spec.config
        length = min(PROBE_TOKENS, config.data.max_prompt_tokens + config.sampling.max_new_tokens - 1)
        # The first token stays: many models give erratic log-probs without their BOS.
        tokens = self._probe[:1] + self._probe[1:][1 - length :]
        return tokens, self._learner.token_logprobs(tokens)

    def save(self, folder: Path) -> None:
        self._process.show("saving")
        self._learner.backend.save(folder)
        self._process.show("waiting")

    def load(self, folder: Path) -> None:
        self._forget_checksums()
        self._learner.backend.load(folder)

    def export(self, folder: Path) -> None:
        self._learner.backend.export(folder)

    def _weights(self) -> Iterator[tuple[str, Any]]:
        """In the engines' type, so that an update too small to change them there changes no checksum."""
        import torch

        from rayrl.checksums import WeightChecksums

        checksums = WeightChecksums()
        weights = self._learner.backend.weights(getattr(torch, self._spec.config.rollout.dtype))
        yield from checksums.passing(weights) if self._rank == 0 else weights
        self._weight_checksums = checksums.result()

    def _adapter(self) -> dict[str, bytes]:
        from rayrl.checksums import file_checksums

        files = self._learner.backend.adapter()
        self._adapter_checksums = file_checksums(files)
        return files

    def _forget_checksums(self) -> None:
        self._adapter_checksums = None
        if not self._spec.config.lora.rank:  # under an adapter the weights are frozen
            self._weight_checksums = None

    def _release_gpu_memory(self) -> None:
        if self._spec.shares_gpu:
            import torch

            torch.cuda.empty_cache()
