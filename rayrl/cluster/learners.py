"""The learner ranks as one. They live and die together."""

import asyncio
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ray

from rayrl.algorithms.sharding import Share
from rayrl.errors import LearnersLost, RunError
from rayrl.records import Metrics, StepSettings

from .supervision import PING_SECONDS, ActorLost, ActorRaised, Handle, Ref, Supervisor, answer


class LearnerWorkerGroup:
    """Every call may raise LearnersLost."""

    def __init__(self, create: Callable[[str, int], Handle], size: int, supervisor: Supervisor) -> None:
        self._create, self.size, self._supervisor, self._config = create, size, supervisor, supervisor.config
        self._ranks: list[Handle] = []
        self._watchers: list[asyncio.Task[None]] = []
        self._advanced = 0.0  # when a rank was last seen to
        self.gpus: list[str] = []  # by rank
        self._sequence_parallel = 1  # neighbouring ranks that get the same share
        self.in_mid_step = False  # the weights may then be those of no step

    @property
    def num_shares(self) -> int:
        return self.size // self._sequence_parallel

    async def start(self) -> None:
        self._ranks = [self._create(f"learner-{rank}", rank) for rank in range(self.size)]
        self._lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._engines: list[Handle] = []
        self.in_mid_step = False
        self.gpus = [gpu for gpus in await self._call("locate") for gpu in gpus]
        (rendezvous,) = await self._call("open_rendezvous", ranks=self._ranks[:1])
        self._sequence_parallel, *_ = await self._call("start", rendezvous)
        self._watchers = [self._supervisor.spawn(self._watch(rank)) for rank in range(self.size)]

    def stop(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        for handle in self._ranks:
            ray.kill(handle)

    async def train(self, settings: StepSettings, shares: list[Share], parts: list[list[Any]]) -> Metrics | None:
        """`parts` has each share's tokens, or references to them. None if the step was abandoned. Raises ActorLost,
        with the weights untouched, if the tokens are gone."""
        own = self._by_rank(shares, parts)
        if self.size > 1 and isinstance(parts[0][0], ray.ObjectRef):
            await self._call("fetch", own=[tokens for _, *tokens in own])  # no rank begins unless all can
        self.in_mid_step = True
        try:
            result = (await self._call("train", settings, own=own))[0]
        except ActorLost as error:
            if self.size > 1:  # the others wait in a collective
                raise LearnersLost(str(error)) from None
            result = error
        self.in_mid_step = False
        if isinstance(result, Exception):
            raise result
        return result

    async def abandon(self) -> bool:
        """No further step is to be begun. False if the present one has begun its updates, and so goes on."""
        return (await self._call("abandon", ranks=self._ranks[:1]))[0]

    async def evaluate(self, shares: list[Share], parts: list[list[Any]]) -> tuple[Metrics, Metrics]:
        return (await self._call("evaluate", own=self._by_rank(shares, parts)))[0]

    async def checksums(self) -> dict[str, int]:
        return (await self._call("checksums"))[0]

    async def canary(self) -> tuple[list[int], list[float]]:
        return (await self._call("canary"))[0]

    async def save(self, folder: Path) -> dict[str, str]:
        """Returns the SHA-256 of each rank's file, by name."""
        return {name: value for own in await self._call("save", folder) for name, value in own.items()}

    async def load(self, folder: Path) -> None:
        await self._call("load", folder)

    async def export(self, folder: Path) -> None:
        await self._call("export", folder)
        for news, _ in await self._call("ping"):  # the run may end before the next ping
            self._supervisor.tell(news)

    async def send_weights(self, engines: list[Handle]) -> None:
        """Raises ActorLost if the engines failed and the learners are still usable."""
        if engines != self._engines:
            await self._call("connect", engines)
        self._engines = []
        # The sender has a deadline of its own; this one is for a collective that ignores it.
        timeout = self._config.sync_timeout + self._config.health_timeout
        await self._gather([rank.send_weights.remote() for rank in self._ranks], timeout)
        self._engines = engines

    def _by_rank(self, shares: list[Share], parts: list[list[Any]]) -> list[tuple]:
        pairs = zip(shares, parts, strict=True)
        return [(share, *tokens) for share, tokens in pairs for _ in range(self._sequence_parallel)]

    async def _call(
        self, method: str, *args: Any, own: Sequence[Sequence] = (), ranks: Sequence[Handle] = ()
    ) -> list[Any]:
        """`own` has each rank's further arguments. Tasks keep their method's name: Ray never forgets a name."""
        calls = []
        for number, rank in enumerate(ranks or self._ranks):
            calls.append(getattr(rank, method).remote(*args, *(own[number] if own else ())))
            await asyncio.sleep(0)
        try:
            return await self._gather(calls, self._config.timeout)
        except ActorRaised as error:
            if isinstance(error.cause, OSError) and method in ("save", "export"):
                raise error.cause from None
            if isinstance(error.cause, ray.exceptions.RayError) and method in ("fetch", "train"):
                raise ActorLost(f"the learners' batch was lost ({error})") from None
            raise RunError(f"The learners failed in `{method}`:\n{error.traceback}") from None

    async def _gather(self, calls: list[Ref], timeout: float) -> list[Any]:
        """`timeout` runs from the last progress of any rank. An exception counts as a rank's own only if all ranks
        return: the death of one raises in the others."""
        tasks, self._advanced = [asyncio.ensure_future(answer(call, None)) for call in calls], time.monotonic()
        try:
            while pending := [task for task in tasks if not task.done()]:
                failed = any(task.done() and task.exception() for task in tasks)
                patience = self._config.health_timeout if failed else self._advanced + timeout - time.monotonic()
                done, _ = await asyncio.wait([*pending, self._lost], timeout=patience, return_when="FIRST_COMPLETED")
                if self._lost.done():
                    raise LearnersLost(self._lost.result())
                if not done and failed:  # the others wait in a collective for the one that raised
                    break
                if not done and time.monotonic() >= self._advanced + timeout:
                    raise LearnersLost(f"they made no progress in {timeout:g} s")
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
        seen = 0
        try:
            while True:
                if (progress := await self._supervisor.ping(self._ranks[rank])) != seen:
                    seen, self._advanced = progress, time.monotonic()
                await asyncio.sleep(PING_SECONDS)
        except ActorLost as error:
            if not self._lost.done():
                self._lost.set_result(f"learner-{rank} was lost: {error}")
