"""Plans each step, and hands every learner rank its share of it."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rayrl.algorithms.objective import Objective
from rayrl.algorithms.sharding import Share, asks_for_group, plan_step, with_advantages
from rayrl.cluster.learners import LearnerWorkerGroup
from rayrl.cluster.rewards import RewardWorkerGroup, StoredGroup
from rayrl.config.model import LearnerConfig
from rayrl.records import Metrics, ScoredGroup, StepSettings, deal

Batch = Sequence[StoredGroup] | Sequence[ScoredGroup]


@dataclass
class Trainer:
    objective: Objective
    config: LearnerConfig
    seed: int
    learners: LearnerWorkerGroup
    rewards: RewardWorkerGroup

    async def train(self, settings: StepSettings, groups: Batch) -> Metrics | None:
        """None if the learners abandoned the step."""
        shares, parts = await self._share_out(
            groups,
            num_updates=self.config.updates_per_step,
            num_passes=self.config.passes_per_step,
            shuffle=(self.seed, settings.version) if self.config.shuffle else None,
        )
        return await self.learners.train(settings, shares, parts)

    async def evaluate(self, groups: Sequence[ScoredGroup]) -> tuple[Metrics, Metrics]:
        """Sums, and what to divide them by."""
        return await self.learners.evaluate(*await self._share_out(groups))

    async def _share_out(self, groups: Sequence[Any], **options: Any) -> tuple[list[Share], list[list[Any]]]:
        algorithm = self.objective.algorithm
        if algorithm.advantage and asks_for_group(algorithm.advantage):  # one at a time: together they may be gigabytes
            whole = map(self.rewards.read, groups)
            metadata = await asyncio.to_thread(list, (with_advantages(group, algorithm.advantage) for group in whole))
        else:
            metadata = [group.metadata for group in groups]
        shares = await asyncio.to_thread(plan_step, metadata, self.objective, self.learners.num_shares, **options)
        wanted = [list(share.advantages) for share in shares]
        if isinstance(groups[0], StoredGroup):
            return shares, await self.rewards.deal(groups, wanted, algorithm.reads_rows)
        dealt = await asyncio.to_thread(deal, dict(enumerate(groups)), wanted, algorithm.reads_rows)
        return shares, [[tokens] for tokens in dealt]
