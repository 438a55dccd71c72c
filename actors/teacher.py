"""A teacher on an engine of its own: it adds its log-probs to each group that the policy has written."""

import asyncio
from dataclasses import replace
from pathlib import Path

import numpy as np

from rayrl.models.source import resolve_model
from rayrl.records import Completion, RolloutGroup

from .rollout import RolloutActor


class TeacherActor(RolloutActor):
    async def start(self, gpus: list[str] | None = None) -> None:
        await super().start(gpus)
        if adapter := resolve_model(self._spec.model).adapter:
            await self._engine.load_adapter(Path(adapter))
        self._show("scoring")

    async def teach(self, group: RolloutGroup) -> tuple[None, RolloutGroup]:
        prompt_ids = np.array(group.prompt.token_ids, np.int32)

        async def taught(completion: Completion) -> Completion:
            logprobs = b""
            for token_ids, trained in completion.sequences(prompt_ids):
                every = np.array(await self._engine.token_logprobs(token_ids.tolist()), np.float32)
                logprobs += every[trained - 1].tobytes()
            return replace(completion, teacher_logprobs=logprobs)

        return None, replace(group, completions=tuple(await asyncio.gather(*map(taught, group.completions))))
