"""A teacher on an engine of its own: it adds its log-probs to each group that the policy has written."""

import asyncio
from dataclasses import replace
from pathlib import Path

from rayrl.algorithms.distillation import with_teacher_logprobs
from rayrl.models.source import resolve_model
from rayrl.records import RolloutGroup

from .engines.errors import quoting_the_cause
from .rollout import RolloutActor


class TeacherActor(RolloutActor):
    async def start(self, gpus: list[str] | None = None) -> None:
        await super().start(gpus)
        if adapter := resolve_model(self._spec.model).adapter:
            await self._engine.load_adapter(Path(adapter))
        self._show("scoring")

    async def teach(self, group: RolloutGroup) -> tuple[None, RolloutGroup]:
        prompt_ids, score = group.prompt.token_ids, self._engine.token_logprobs
        with quoting_the_cause(self._recent_output):
            completions = await asyncio.gather(
                *(with_teacher_logprobs(each, prompt_ids, score) for each in group.completions)
            )
        return None, replace(group, completions=tuple(completions))
