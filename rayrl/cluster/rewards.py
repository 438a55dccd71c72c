"""The reward actors as one fleet, and the scored groups that they leave in Ray's store."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import ray

from rayrl.records import GroupMetadata, GroupSummary, Key, ScoredGroup

from .supervision import ActorLost, Ref, answer
from .worker_group import WorkerGroup

GROUPS_PER_DEAL = 32  # a reward actor holds that many at a time


class StoredGroup(NamedTuple):
    outline: GroupMetadata
    ref: Ref  # of the ScoredGroup

    @classmethod
    def of(cls, group: ScoredGroup) -> "StoredGroup":
        return cls(group.metadata, ray.put(group))


class RewardWorkerGroup(WorkerGroup):
    async def score(self, parts: Sequence[Ref], evaluation: bool = False) -> tuple[GroupSummary, StoredGroup]:
        (summary, outline), (ref,) = await self.call("score", evaluation, *parts)
        return summary, StoredGroup(outline, ref)

    async def deal(self, groups: Sequence[StoredGroup], wanted: list[list[Key]], with_rows: bool) -> list[list[Ref]]:
        """For each rank, the objects that hold its keys and no others. Ray can only move an object whole."""
        calls = []
        for first in range(0, len(groups), GROUPS_PER_DEAL):
            some = [[key for key in keys if first <= key[0] < first + GROUPS_PER_DEAL] for keys in wanted]
            refs = [group.ref for group in groups[first : first + GROUPS_PER_DEAL]]
            calls.append(asyncio.ensure_future(self.call("deal", first, some, with_rows, *refs, num_refs=len(wanted))))
            await asyncio.sleep(0)
        return [list(parts) for parts in zip(*(refs for _, refs in await asyncio.gather(*calls)), strict=True)]

    async def fetch(self, groups: Sequence[StoredGroup]) -> list[ScoredGroup]:
        """Brings the tokens to the controller, to be written down. Raises ActorLost if any are gone."""
        return await asyncio.gather(*(answer(group.ref, self._supervisor.config.timeout) for group in groups))

    def read(self, group: StoredGroup) -> ScoredGroup:
        """The same for one group. It blocks, so it is for a thread."""
        try:
            return ray.get(group.ref, timeout=self._supervisor.config.timeout)
        except ray.exceptions.RayError as error:
            raise ActorLost(f"a scored group was lost with its node ({type(error).__name__})") from None

    def read_those_left(self, groups: Mapping[int, StoredGroup]) -> Iterator[tuple[int, ScoredGroup]]:
        """One at a time, each with its key, and without those that are lost."""
        for key, group in groups.items():
            with suppress(ActorLost):
                yield key, self.read(group)
