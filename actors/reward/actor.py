"""The reward actor: a `Scorer` as Ray runs it. It also cuts scored groups into the learners' shares."""

from pathlib import Path
from typing import Any

from rayrl.cluster.actor_process import ActorProcess, Heartbeat
from rayrl.records import GroupMetadata, GroupSummary, Key, RolloutGroup, ScoredGroup, Tokens, deal

from .scorer import Scorer


class RewardActor(ActorProcess):
    """The first result of each call is small. The others stay in Ray's store, where the controller passes them on."""

    def __init__(self, name: str, logs_dir: Path | None, *args: Any, **kwargs: Any) -> None:
        super().__init__(name, logs_dir)
        self._scorer = Scorer(*args, **kwargs)

    async def start(self) -> None:
        self._prepare()
        await self._scorer.start()
        self._show("scoring")

    async def ping(self) -> Heartbeat:
        return self._report()

    async def score(
        self, evaluation: bool, *parts: RolloutGroup
    ) -> tuple[tuple[GroupSummary, GroupMetadata], ScoredGroup]:
        summary, group = await self._scorer.score(*parts, evaluation=evaluation)
        return (summary, group.metadata), group

    async def deal(
        self, first: int, wanted: list[list[Key]], with_rows: bool, *groups: ScoredGroup
    ) -> tuple[Tokens | None, ...]:
        return None, *deal(dict(enumerate(groups, first)), wanted, with_rows)
