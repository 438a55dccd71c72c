"""Actors of one kind that hold no state of the run, so that any of them can take any call."""

import asyncio
import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import ray

from rayrl.errors import RunError

from .supervision import ActorLost, ActorRaised, Handle, Ref, Replaceable, Supervisor, living


class ActorPool:
    replaces_on_error = False  # else an error in a call ends the run

    def __init__(self, kind: str, create: Callable[[str, int], Handle], size: int, supervisor: Supervisor) -> None:
        self._changed = asyncio.Event()
        self._loads: Counter[Replaceable] = Counter()
        self._actors = [
            Replaceable(
                f"{kind}-{i}", functools.partial(create, f"{kind}-{i}", i), tuple, supervisor, self._changed.set
            )
            for i in range(size)
        ]

    async def start(self) -> None:
        await asyncio.gather(*(actor.start() for actor in self._actors))

    def stop(self) -> None:
        for actor in self._actors:
            actor.stop()

    async def call(self, method: str, *args: Any, num_refs: int = 1) -> tuple[Any, list[Ref]]:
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
                if not self.replaces_on_error:
                    raise RunError(f"{actor.name} failed:\n{error.traceback}") from None
                actor.fail(handle, error)
            except ActorLost as error:
                actor.fail(handle, error)
            finally:
                self._loads[actor] -= 1
