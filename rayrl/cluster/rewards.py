"""The reward actors as one fleet, and the scored groups that they leave in Ray's store."""

import asyncio
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ray

from rayrl.errors import RunError
from rayrl.records import GroupSummary, Key, Outline, ScoredGroup

from .supervision import ActorLost, ActorRaised, Handle, Ref, Replaceable, Supervisor, answer, living

GROUPS_PER_DEAL = 32  # a reward actor holds that many at a time


class StoredGroup(NamedTuple):
    outline: Outline
    ref: Ref  # of the ScoredGroup

    @classmethod
    def of(cls, group: ScoredGroup) -> "StoredGroup":
        return cls(group.outline, ray.put(group))

    def read(self, timeout: float) -> ScoredGroup:
        """It blocks, so it is for a thread."""
        try:
            return ray.get(self.ref, timeout=timeout)
        except ray.exceptions.RayError as error:
            raise ActorLost(f"a scored group was lost with its node ({type(error).__name__})") from None


class RewardFleet:
    def __init__(self, create: Callable[[str, int], Handle], size: int, supervisor: Supervisor) -> None:
        self.timeout = supervisor.config.timeout
        self._changed = asyncio.Event()
        self._loads: Counter[Replaceable] = Counter()
        self._actors = [
            Replaceable(
                f"reward-{i}", functools.partial(create, f"reward-{i}", i), tuple, supervisor, self._changed.set
            )
            for i in range(size)
        ]

    async def start(self) -> None:
        await asyncio.gather(*(actor.start() for actor in self._actors))

    def stop(self) -> None:
        for actor in self._actors:
            actor.stop()

    async def score(self, parts: Sequence[Ref], evaluation: bool = False) -> tuple[GroupSummary, StoredGroup]:
        (summary, outline), (ref,) = await self._call("score", evaluation, *parts)
        return summary, StoredGroup(outline, ref)

    async def deal(self, groups: Sequence[StoredGroup], wanted: list[list[Key]], with_rows: bool) -> list[list[Ref]]:
        """For each rank, the objects that hold its keys and no others. Ray can only move an object whole."""
        calls = []
        for first in range(0, len(groups), GROUPS_PER_DEAL):
            some = [[key for key in keys if first <= key[0] < first + GROUPS_PER_DEAL] for keys in wanted]
            refs = [group.ref for group in groups[first : first + GROUPS_PER_DEAL]]
            calls.append(asyncio.ensure_future(self._call("deal", first, some, with_rows, *refs, num_refs=len(wanted))))
            await asyncio.sleep(0)
        return [list(parts) for parts in zip(*(refs for _, refs in await asyncio.gather(*calls)), strict=True)]

    async def fetch(self, groups: Sequence[StoredGroup]) -> list[ScoredGroup]:
        """Brings the tokens to the controller, to be written down."""
        return await asyncio.gather(*(answer(group.ref, self.timeout) for group in groups))

    async def _call(self, method: str, *args: Any, num_refs: int = 1) -> tuple[Any, list[Ref]]:
        """A call outlives its actor: another makes it again. Raises ActorLost if its arguments are gone."""
        while True:
            actor = min(await living(self._actors, self._changed), key=self._loads.__getitem__)
            handle = actor.handle
            self._loads[actor] += 1
            try:
                return await actor.call(method, *args, num_refs=num_refs)
            except ActorRaised as error:
                if isinstance(error.cause, ray.exceptions.RayError):
                    raise
                raise RunError(f"{actor.name} failed:\n{error.traceback}") from None
            except ActorLost as error:
                actor.fail(handle, error)
            finally:
                self._loads[actor] -= 1
