"""A teacher on an engine of its own: it adds its log-probs to each group that the policy has written."""

import asyncio
from dataclasses import replace
from pathlib import Path

import numpy as np

from rayrl.cluster.actor_process import ActorProcess, Report
from rayrl.models.chat import Chat
from rayrl.models.source import resolve_model
from rayrl.records import Completion, RolloutGroup

from . import engines
from .engines.base import EngineSpec


class TeacherActor:
    def __init__(self, name: str, spec: EngineSpec, logs_dir: Path | None) -> None:
        self._name, self._spec = name, spec
        self._process = ActorProcess(name, logs_dir)

    def __repr__(self) -> str:
        return self._name

    async def start(self) -> None:
        self._process.prepare()
        self._engine = await engines.create_engine(self._spec, Chat.of(self._spec.model, self._spec.data))
        if adapter := resolve_model(self._spec.model).adapter:
            await self._engine.load_adapter(Path(adapter))
        self._process.show("scoring")

    async def ping(self) -> Report:
        await self._engine.ping()
        return self._process.report()

    async def teach(self, group: RolloutGroup) -> tuple[None, RolloutGroup]:
        prompt_ids = np.array(group.prompt.token_ids, np.int32)

        async def taught(completion: Completion) -> Completion:
            logprobs = b""
            for token_ids, trained in completion.strands(prompt_ids):
                logprobs += np.array(await self._engine.token_logprobs(token_ids.tolist()), np.float32)[
                    trained - 1
                ].tobytes()
            return replace(completion, teacher_logprobs=logprobs)

        return None, replace(group, completions=tuple(await asyncio.gather(*map(taught, group.completions))))
