"""Groups pass between actors in parcels, because a Ray call costs more than the rest of a small group's handling.

A parcel is a Ray object: the groups that an actor finished at about the same time, by key.
"""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import ray

Parcel = dict[int, Any]

LINGER_SECONDS = 0.02  # the longest that a finished group waits for company


@dataclass(frozen=True)
class Slot:
    """Stands for one group of a parcel."""

    key: int
    parcel: Any = None  # the reference

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the reference: Ray fetches only those that are arguments of their own."""
        return Slot, (self.key,)


def parcels_of(values: Iterable[Any]) -> list[Any]:
    """The references to pass along with these values, each once."""
    return list(dict.fromkeys(value.parcel for value in values if isinstance(value, Slot)))


def unpack(values: Iterable[Any], parcels: Sequence[Parcel]) -> list[Any]:
    """The values, with each slot's group in its place."""
    groups = {key: group for parcel in parcels for key, group in parcel.items()}
    return [groups[value.key] if isinstance(value, Slot) else value for value in values]


class ParcelActor:
    """The actor's end of a `Courier`."""

    def __init__(self) -> None:
        self._jobs: dict[int, asyncio.Task[tuple[Any, Any]]] = {}

    @ray.method(num_returns=2, enable_task_events=False)
    async def begin(self, method: str, jobs: dict[int, Sequence[Any]], *parcels: Parcel) -> tuple[Parcel, Parcel]:
        """Calls the method on each job's arguments, side by side, and collects. It returns a summary and a group."""
        for key, arguments in jobs.items():
            self._jobs[key] = asyncio.create_task(getattr(self, method)(*unpack(arguments, parcels)))
        return await self.collect(list(jobs))

    @ray.method(num_returns=2, enable_task_events=False)
    async def collect(self, keys: list[int]) -> tuple[Parcel, Parcel]:
        """The first of these jobs to finish. Two Ray objects let the controller read the summaries alone."""
        tasks = [self._jobs[key] for key in keys]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait(tasks, timeout=LINGER_SECONDS)
        results = {key: self._jobs.pop(key).result() for key in keys if self._jobs[key].done()}
        return {key: result[0] for key, result in results.items()}, {key: result[1] for key, result in results.items()}
