"""The learner ranks as one. They live and die together."""

import asyncio
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ray

from rayrl.errors import RunError
from rayrl.loops.protocols import ActorLost, LearnersLost, Ref
from rayrl.parcels import parcels_of
from rayrl.records import Metrics, ScoredGroup, StepPlan

from .supervision import PING_SECONDS, ActorRaised, Handle, Supervisor, answer


class LearnerGroup:
    def __init__(self, create: Callable[[str, int], Handle], size: int, supervisor: Supervisor) -> None:
        self._create, self._size, self._supervisor, self._config = create, size, supervisor, supervisor.config
        self._ranks: list[Handle] = []
        self._watchers: list[asyncio.Task[None]] = []
        self.gpus: list[str] = []  # by rank

    async def start(self) -> None:
        self._ranks = [self._create(f"learner-{rank}", rank) for rank in range(self._size)]
        self._lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._engines: list[Handle] = []
        self.gpus = [gpu for gpus in await self._call("locate") for gpu in gpus]
        (rendezvous,) = await self._call("open_rendezvous", ranks=self._ranks[:1])
        await self._call("start", rendezvous)
        self._watchers = [self._supervisor.spawn(self._watch(rank)) for rank in range(self._size)]

    def stop(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        for handle in self._ranks:
            ray.kill(handle)

    async def train(self, plan: StepPlan, groups: Sequence[Ref]) -> Metrics:
        label = f"train step {plan.version + 1}"
        return (await self._call("train", plan, groups, *parcels_of(groups), label=label))[0]

    async def evaluate(self, groups: Sequence[ScoredGroup]) -> tuple[Metrics, Metrics]:
        return (await self._call("evaluate", *groups))[0]

    async def checksums(self) -> dict[str, int]:
        return (await self._call("checksums"))[0]

    async def probe(self) -> tuple[list[int], list[float]]:
        return (await self._call("probe"))[0]

    async def save(self, folder: Path) -> None:
        await self._call("save", folder)

    async def load(self, folder: Path) -> None:
        await self._call("load", folder)

    async def export(self, folder: Path) -> None:
        await self._call("export", folder)
        self._supervisor.tell((await self._call("ping"))[0])  # the run may end before the next ping

    async def send_weights(self, engines: list[Handle]) -> None:
        """Raises ActorLost if the engines failed and the learners are still usable."""
        if engines != self._engines:
            await self._call("connect", engines)
        self._engines = []
        # The sender has a deadline of its own; this one is for a collective that ignores it.
        timeout = self._config.sync_timeout + self._config.health_timeout
        await self._gather([rank.send_weights.remote() for rank in self._ranks], timeout)
        self._engines = engines

    async def _call(self, method: str, *args: Any, ranks: Sequence[Handle] = (), label: str = "") -> list[Any]:
        calls = [getattr(rank, method).options(name=label or method).remote(*args) for rank in ranks or self._ranks]
        try:
            return await self._gather(calls, self._config.timeout)
        except ActorRaised as error:
            if isinstance(error.cause, OSError) and method in ("save", "export"):
                raise error.cause from None
            if isinstance(error.cause, ray.exceptions.RayError):  # the step's groups were lost with their node
                raise LearnersLost(f"their batch was lost ({error})") from None
            raise RunError(f"The learners failed in `{method}`:\n{error.traceback}") from None

    async def _gather(self, calls: list[Ref], timeout: float) -> list[Any]:
        """An exception counts as a rank's own only if all ranks return: the death of one raises in the others."""
        tasks = [asyncio.ensure_future(answer(call, timeout)) for call in calls]
        try:
            while pending := [task for task in tasks if not task.done()]:
                failed = any(task.done() and task.exception() for task in tasks)
                patience = self._config.health_timeout if failed else None
                done, _ = await asyncio.wait([*pending, self._lost], timeout=patience, return_when="FIRST_COMPLETED")
                if self._lost.done():
                    raise LearnersLost(self._lost.result())
                if not done:  # the others wait in a collective for the one that raised
                    break
            errors = {rank: error for rank, task in enumerate(tasks) if task.done() and (error := task.exception())}
            for rank, error in errors.items():
                if type(error) is ActorLost:
                    raise LearnersLost(f"learner-{rank} was lost: {error}")
            for error in errors.values():
                raise error
            return [task.result() for task in tasks]
        finally:
            for task in tasks:
                if not task.cancel():
                    task.exception()  # marks it as seen

    async def _watch(self, rank: int) -> None:
        try:
            while True:
                await self._supervisor.ping(self._ranks[rank])
                await asyncio.sleep(PING_SECONDS)
        except ActorLost as error:
            if not self._lost.done():
                self._lost.set_result(f"learner-{rank} was lost: {error}")
