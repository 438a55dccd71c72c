"""Makes one Ray call of the jobs that are given to an actor together, and answers each as it finishes."""

import asyncio
import itertools
from typing import Any

from rayrl.parcels import Slot, parcels_of

from .supervision import Handle, Replaceable, Supervisor

MAX_JOBS_PER_CALL = 64

_keys = itertools.count()  # shared, since one call may bring the parcels of several actors

Jobs = dict[int, tuple[tuple[Any, ...], asyncio.Future[tuple[Any, Slot]]]]  # by key: the arguments, and the result


class Courier:
    """For one method of a `ParcelActor`."""

    def __init__(self, actor: Replaceable, method: str, supervisor: Supervisor) -> None:
        self._actor, self._method, self._supervisor = actor, method, supervisor
        self._unsent: Jobs = {}

    async def call(self, *arguments: Any) -> tuple[Any, Slot]:
        """The job's summary and its group. A Ray call that fails raises its error in all of its unfinished jobs."""
        if len(self._unsent) in (0, MAX_JOBS_PER_CALL):
            self._unsent = {}
            self._supervisor.spawn(self._deliver(self._actor.handle, self._unsent))  # at the loop's next turn
        result: asyncio.Future[tuple[Any, Slot]] = asyncio.get_running_loop().create_future()
        self._unsent[next(_keys)] = arguments, result
        return await result

    async def _deliver(self, handle: Handle, jobs: Jobs) -> None:
        if self._unsent is jobs:
            self._unsent = {}
        try:
            arguments = {key: job[0] for key, job in jobs.items()}
            parcels = parcels_of(itertools.chain(*arguments.values()))
            await self._collect(jobs, self._actor.require(handle).begin.remote(self._method, arguments, *parcels))
            while jobs:  # those of cancelled callers too, or the actor would keep them
                await self._collect(jobs, self._actor.require(handle).collect.remote(list(jobs)))
        except Exception as error:
            for _, result in jobs.values():
                if not result.cancelled():
                    result.set_exception(error)

    async def _collect(self, jobs: Jobs, call: list[Any]) -> None:
        summaries, parcel = call
        for key, summary in (await self._actor.wait(summaries)).items():
            if not (result := jobs.pop(key)[1]).cancelled():
                result.set_result((summary, Slot(key, parcel)))
