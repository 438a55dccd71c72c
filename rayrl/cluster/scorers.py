"""The reward actors as one pool."""

import asyncio
import functools
from collections import Counter
from collections.abc import Callable, Sequence

import ray

from rayrl.errors import RunError
from rayrl.loops.protocols import ActorLost, Ref
from rayrl.parcels import parcels_of, unpack
from rayrl.records import GroupSummary, ScoredGroup

from .courier import Courier
from .supervision import ActorRaised, Handle, Replaceable, Supervisor, answer, living


class ScorerPool:
    def __init__(self, create: Callable[[str], Handle], size: int, supervisor: Supervisor) -> None:
        self._timeout = supervisor.config.timeout
        self._changed = asyncio.Event()
        self._loads: Counter[Replaceable] = Counter()
        names = [f"reward-{index}" for index in range(size)]
        self._actors = [
            Replaceable(name, functools.partial(create, name), tuple, supervisor, self._changed.set) for name in names
        ]
        self._couriers = {actor: Courier(actor, "score", supervisor) for actor in self._actors}

    async def start(self) -> None:
        await asyncio.gather(*(actor.start() for actor in self._actors))

    def stop(self) -> None:
        for actor in self._actors:
            actor.stop()

    async def score(self, parts: Sequence[Ref], evaluation: bool = False) -> tuple[GroupSummary, Ref]:
        """A group outlives its reward actor: another scores it again."""
        while True:
            actor = min(await living(self._actors, self._changed), key=self._loads.__getitem__)
            handle = actor.handle
            self._loads[actor] += 1
            try:
                return await self._couriers[actor].call(evaluation, *parts)
            except ActorRaised as error:
                if isinstance(error.cause, ray.exceptions.RayError):  # a parcel was lost with its node
                    raise
                raise RunError(f"{actor.name} failed:\n{error.traceback}") from None
            except ActorLost as error:
                actor.fail(handle, error)
            finally:
                self._loads[actor] -= 1

    async def fetch(self, groups: Sequence[Ref]) -> list[ScoredGroup]:
        return unpack(groups, await asyncio.gather(*(answer(parcel, self._timeout) for parcel in parcels_of(groups))))
