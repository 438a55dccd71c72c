"""The rollout actors as one fleet, which keeps the living ones on the learners' weights."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from rayrl import notices
from rayrl.errors import Refused, RunError
from rayrl.records import RolloutRequest

from .learners import LearnersLost, LearnerWorkerGroup
from .placement import Placement
from .supervision import ActorLost, Handle, Ref, Replaceable, Supervisor
from .sync_state import SyncState
from .worker_group import WorkerGroup

SETTLE_SECONDS = 10  # for an engine's part in a sync to end, once the learners' part has


class EngineWorkerGroup(WorkerGroup):
    """`learners` is None when a model is only evaluated; `adapter` then holds its files, if it is one."""

    def __init__(
        self,
        create: Callable[[str, int], Handle],
        placement: Placement,
        supervisor: Supervisor,
        learners: LearnerWorkerGroup | None,
        max_gap: float,
        adapter: dict[str, bytes] | None = None,
    ) -> None:
        super().__init__("rollout", create, placement.num_engines, supervisor)
        self.available: set[int] = set()  # the engines that are alive and hold the current weights
        self.on_change: Callable[[], None] = lambda: None  # called when `available` has changed
        self._placement, self._learners, self._max_gap, self._adapter = placement, learners, max_gap, adapter
        self._timeout = supervisor.config.sync_timeout
        self._version = 0
        self._has_synced = False
        self._held: list[asyncio.Lock] = []

    async def end_episodes(self) -> None:
        """Lets the environments of those that still run close."""
        await self._each(self._actors, lambda handle: handle.end_episodes.remote())

    async def generate(self, engine: int, request: RolloutRequest) -> Ref:
        """Raises ActorLost or Refused."""
        if engine not in self.available:
            raise ActorLost(f"rollout-{engine} is down")
        try:
            with _calling(self._actors[engine]):
                _, (group,) = await self._actors[engine].call("generate", request)
        except Refused as error:
            row = f"row {request.prompt.id} of {request.prompt.source}"
            self._supervisor.once(notices.ENGINE_REFUSED, row=row, error=error)
            raise
        return group

    async def sleep(self) -> None:
        """If the learners need the engines' hardware, holds the engines until the next sync."""
        if self._placement.shares_gpus and not self._held:  # an engine cannot start on a GPU that is training
            for actor in self._actors:
                await actor.restarting.acquire()
                self._held.append(actor.restarting)
        if self._placement.colocate:
            sleep = self._placement.shares_gpus
            await self._each(self._actors, lambda handle: handle.pause.remote(sleep))

    async def recover(self) -> None:
        """Returns once an engine is available. Call it only while the learners are idle."""
        if not self.available:
            await self.sync(self._version)

    async def sync(self, version: int) -> float:
        """Gives the learners' weights to every living engine, waiting for one if there is none.
        Returns the largest log-prob gap that an engine then shows."""
        self._version = version
        while self._held:
            self._held.pop().release()
        while True:
            if (gap := await self._try_sync(await self._living())) is not None:
                self._has_synced = True
                return gap

    async def _try_sync(self, actors: list[Replaceable]) -> float | None:
        """None if it is to be tried again."""
        actors = list(await self._each(actors, lambda handle: handle.pause.remote()))
        canary = None
        if self._learners and actors:
            handles = {actor: actor.handle for actor in actors}
            try:
                await self._learners.send_weights(list(handles.values()))
            except (ActorLost, LearnersLost) as error:
                await self._mend(handles, error)
                return None
            actors = await self._check_checksums(actors, await self._learners.checksums())
            canary = await self._learners.canary()
        elif self._adapter:
            actors = list(await self._each(actors, lambda handle: handle.load_adapter.remote(self._adapter)))
        results = await self._each(actors, lambda handle: handle.resume.remote(self._version, canary and canary[0]))
        gaps = [self._check_gap(actor, logprobs, canary[1]) for actor, logprobs in results.items()] if canary else []
        self.available.update(map(self._actors.index, results))
        self.on_change()
        return max(gaps, default=0.0) if results else None

    async def _mend(self, handles: dict[Replaceable, Handle], error: ActorLost | LearnersLost) -> None:
        """After a sync has failed, restarts the engines that it left unusable, and blames only what caused it."""
        states = await asyncio.gather(*(self._sync_state(actor, handle) for actor, handle in handles.items()))
        worst = SyncState.DEAD if isinstance(error, LearnersLost) else max(state for state, _ in states)
        if worst < SyncState.DEAD and not self._has_synced:
            raise RunError(f"The engines could not take the learners' weights: {error}") from None
        for (actor, handle), (state, reason) in zip(handles.items(), states, strict=True):
            if state == worst > SyncState.CUT_OFF:
                actor.fail(handle, f"it failed in a weight sync: {reason}")
            elif state > SyncState.WHOLE:
                actor.fail(handle, "a weight sync broke off, through no fault of its own", at_fault=False)
        if isinstance(error, LearnersLost):
            raise error
        if worst <= SyncState.CUT_OFF:
            self._supervisor.count_restart("the weight sync", error)

    async def _sync_state(self, actor: Replaceable, handle: Handle) -> tuple[SyncState, str]:
        timeout = self._supervisor.config.health_timeout
        try:
            call = actor.require(handle).sync_state.remote(min(SETTLE_SECONDS, timeout / 2), self._timeout)
            return await actor.wait(call, timeout)
        except ActorLost as error:
            return SyncState.DEAD, str(error)

    async def _check_checksums(self, actors: list[Replaceable], expected: dict[str, int]) -> list[Replaceable]:
        """Returns the survivors. This sees a lost update, which in bfloat16 moves log-probs less than rounding does."""
        results = await self._each(actors, lambda handle: handle.differing.remote(expected))
        for actor, names in results.items():
            if names:
                raise RunError(
                    f"{actor.name} has wrong weights: after the sync to version {self._version}, {len(names)} of "
                    f"{len(expected)} checksums differ from the learner's, such as that of {names[0]}. "
                    "Run the same command again to resume."
                )
        return list(results)

    def _check_gap(self, actor: Replaceable, logprobs: list[float], expected: list[float]) -> float:
        gap = fmean(abs(got - want) for got, want in zip(logprobs, expected, strict=True))
        if not gap <= self._max_gap:
            raise RunError(
                f"{actor.name} has wrong weights: after the sync to version {self._version} its log-probs differ from "
                f"the learner's by {gap:.3g} on average. If a gap of that size is expected, as with a quantised "
                f"engine, raise rollout.max_logprob_gap (now {self._max_gap:g})."
            )
        return gap

    async def _each(self, actors: list[Replaceable], invoke: Callable[[Handle], Ref]) -> dict[Any, Any]:
        """The results of those that survive the call."""
        handles = [actor.handle for actor in actors]

        async def call(actor: Replaceable) -> Any:
            with _calling(actor) as handle:
                return await actor.wait(invoke(handle), self._timeout)

        results = await asyncio.gather(*map(call, actors), return_exceptions=True)
        for result in results:
            if isinstance(result, BaseException) and not isinstance(result, ActorLost):
                raise result
        outcomes = zip(actors, handles, results, strict=True)
        return {actor: result for actor, handle, result in outcomes if handle is not None and actor.handle is handle}

    def _start_arguments(self, index: int) -> tuple[Any, ...]:
        if not (self._placement.shares_gpus and self._learners):
            return ()
        width = self._placement.tensor_parallel
        return (self._learners.gpus[index * width : (index + 1) * width],)

    def _actor_changed(self, index: int) -> None:
        self.available.discard(index)  # one that has just come up gets its weights at the next sync
        super()._actor_changed(index)
        self.on_change()


@contextmanager
def _calling(actor: Replaceable) -> Iterator[Handle]:
    """An actor that loses a call is given up."""
    handle = actor.require(actor.handle)
    try:
        yield handle
    except ActorLost as error:
        actor.fail(handle, error)
        raise
