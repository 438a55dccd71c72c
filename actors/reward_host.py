"""The reward actor as Ray runs it. `rayrl check` uses the plain one, without Ray."""

from pathlib import Path
from typing import Any

from rayrl.actor_process import ActorProcess, LogLines
from rayrl.parcels import ParcelActor
from rayrl.records import GroupSummary, RolloutGroup, ScoredGroup

from .reward import RewardActor


class RewardHost(ParcelActor):
    def __init__(self, name: str, logs_dir: Path | None, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self._name = name
        self._process = ActorProcess(name, logs_dir)
        self._actor = RewardActor(*args, **kwargs)

    def __repr__(self) -> str:
        return self._name

    async def start(self) -> None:
        self._process.prepare()
        await self._actor.start()
        self._process.show("scoring")

    async def ping(self) -> LogLines:
        return self._process.report()

    async def score(self, evaluation: bool, *parts: RolloutGroup) -> tuple[GroupSummary, ScoredGroup]:
        return await self._actor.score(*parts, evaluation=evaluation)
