"""The rollout actor: token ids in; token ids, log-probs and the policy versions that wrote them out."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rayrl.agents.spec import AgentSpec
from rayrl.cluster import progress
from rayrl.cluster.actor_process import ActorProcess, Heartbeat
from rayrl.cluster.gpus import check_gpus, local_gpus
from rayrl.cluster.sync_state import SyncRecord, SyncState
from rayrl.errors import Refused, RunError
from rayrl.models.chat import Chat
from rayrl.records import Completion, RolloutGroup, RolloutRequest

from . import engines
from .engines.base import EngineSpec, Generation
from .episodes.runner import Episodes


class RolloutActor(ActorProcess):
    def __init__(self, name: str, spec: EngineSpec, logs_dir: Path | None, agent: AgentSpec | None = None) -> None:
        super().__init__(name, logs_dir)
        self._spec, self._agent = spec, agent
        self._episodes: Episodes | None = None
        self._version = 0
        self._paused = False
        self._sync = SyncRecord()
        self._weight_checksums: list[dict[str, int]] = [{}]  # by worker
        self._adapter_checksums: dict[str, int] = {}
        self._adapter_dir = tempfile.TemporaryDirectory(prefix="rayrl-adapter-")

    async def start(self, gpus: list[str] | None = None) -> None:
        """`gpus` are those of colocated learners; otherwise Ray has chosen them."""
        self._prepare()
        if gpus is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        if self._spec.device.kind == "cuda":
            check_gpus(local_gpus(f"The node {self._address}"), {"rollout.dtype": self._spec.rollout.dtype})
        self._chat = Chat.of(self._spec.model, self._spec.data)
        self._engine = await engines.create_engine(self._spec, self._chat)
        if self._agent:
            self._episodes = Episodes(self._agent, self._chat, self._sample, lambda: self._version)
            await self._episodes.start()

    async def ping(self) -> Heartbeat:
        if self._paused:  # it may be waiting on a step or a broadcast, which have deadlines of their own
            self._engine.check_alive()
            progress.advance()
        else:
            await self._engine.ping()
        if self._episodes and self._episodes.is_in_users_code:  # which has its own deadlines too
            progress.advance()
        return self._report()

    async def generate(self, request: RolloutRequest) -> tuple[None, RolloutGroup]:
        """Two Ray objects, so that the controller can wait for the group without fetching it."""
        if self._episodes:
            return None, await self._episodes.run(request)
        group = await self._sample(request)
        with _reading():
            completions = tuple(self._chat.markup.read(each, request.prompt.text) for each in group.completions)
        return None, replace(group, completions=completions)

    async def end_episodes(self) -> None:
        if self._episodes:
            await self._episodes.close()

    async def pause(self, sleep: bool = False) -> None:
        if not self._paused:
            self._paused = True
            await self._engine.pause()
            self._show("paused")
        if sleep:
            await self._engine.sleep()

    async def resume(self, version: int, canary: list[int] | None) -> list[float]:
        """Returns the log-probs that the new weights give to the canary's tokens."""
        self._version = version
        await self._engine.resume()
        self._paused = False
        self._show("generating", version)
        return await self._engine.token_logprobs(canary) if canary else []

    async def join_broadcast(self, info: dict[str, Any]) -> None:
        with self._sync.step():
            await self._engine.join_broadcast(info)

    async def start_update(self) -> None:
        self._show("receiving weights")
        with self._sync.step(leaves_mixed=True):
            await self._engine.start_update()

    async def receive(self, info: dict[str, Any]) -> None:
        with self._sync.step(leaves_mixed=True):
            await self._engine.receive(info)

    async def finish_update(self) -> None:
        with self._sync.step():
            update = await self._engine.finish_update()
        self._weight_checksums = update.checksums
        if missing := update.missing:
            raise RunError(
                f"The weight sync left {len(missing)} of {self._name}'s parameters unchanged, such as {missing[0]}. "
                "The engine and the learner disagree about this model; try --rollout.engine transformers."
            )

    async def load_adapter(self, files: dict[str, bytes]) -> None:
        from rayrl.cluster.checksums import file_checksums

        folder = Path(self._adapter_dir.name)
        with self._sync.step():
            for name, content in files.items():
                (folder / name).unlink(missing_ok=True)  # the old adapter's tensors may be mapped from this file
                (folder / name).write_bytes(content)
            await self._engine.load_adapter(folder)
        self._adapter_checksums = file_checksums(files)

    async def sync_state(self, patience: float, timeout: float) -> tuple[SyncState, str]:
        state = await self._sync.state(self._engine.ping, patience, timeout)
        self._engine.check_alive()  # vLLM never answers a call that its process died in
        return state

    async def differing(self, checksums: dict[str, int]) -> list[str]:
        """The tensors and adapter files that some worker has not loaded with these checksums."""
        held = [own | self._adapter_checksums for own in self._weight_checksums]
        return [name for name, value in checksums.items() if any(own.get(name) != value for own in held)]

    async def _sample(self, request: RolloutRequest) -> RolloutGroup:
        first_version = self._version
        generations = await self._engine.generate(request)
        with _reading():
            completions = tuple(self._completion(each, request.stop, first_version) for each in generations)
            raw_texts = tuple(self._text(each, request.stop, special_tokens=True) for each in generations)
        return RolloutGroup(request.prompt, completions, raw_texts)

    def _text(self, generation: Generation, stop: tuple[str, ...], *, special_tokens: bool) -> str:
        """Up to the end of the first stop string, which may lie within a token."""
        text = self._chat.decode(generation.token_ids, stop)
        end = min((text.index(string) + len(string) for string in stop if string in text), default=len(text))
        if not special_tokens:
            return text[:end]
        return self._chat.tokenizer.decode(generation.token_ids).removesuffix(text[end:])

    def _completion(self, generation: Generation, stop: tuple[str, ...], first_version: int) -> Completion:
        return Completion(
            token_ids=np.array(generation.token_ids, np.int32),
            logprobs=np.array(generation.logprobs, np.float32),
            mask=np.ones(len(generation.token_ids), bool),
            text=self._text(generation, stop, special_tokens=False),
            finish_reason="stop" if generation.finished else "length",
            first_version=first_version,
            last_version=self._version,
        )


@contextmanager
def _reading() -> Iterator[None]:
    """What the model wrote may be anything, and is no fault of the engine's."""
    try:
        yield
    except Exception as error:
        raise Refused(f"Its reply could not be read ({error!r:.200}).") from None
