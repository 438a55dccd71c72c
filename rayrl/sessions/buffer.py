"""Carries out the sampling policy: each group is generated and scored as a task of its own."""

import asyncio
import time
from collections.abc import Sequence

from rayrl import notices
from rayrl.cluster.engines import EngineWorkerGroup
from rayrl.cluster.rewards import RewardWorkerGroup, StoredGroup
from rayrl.cluster.supervision import ActorLost, Ref
from rayrl.cluster.teachers import TeacherWorkerGroup
from rayrl.errors import Refused, RunError
from rayrl.records import Metrics, ScoredGroup
from rayrl.sampling import Launch, Outcome, RolloutScheduler

from .read_ahead import ReadAhead

MAX_LOST_BATCHES = 5  # of one step


class RolloutBuffer:
    """Call `abort` when done with it."""

    def __init__(
        self,
        policy: RolloutScheduler,
        prompts: ReadAhead,
        engines: EngineWorkerGroup,
        rewards: RewardWorkerGroup,
        teachers: TeacherWorkerGroup,
    ) -> None:
        self.policy, self._engines, self._rewards, self._teachers = policy, engines, rewards, teachers
        self.kept: dict[int, StoredGroup] = {}  # by key. Ray frees a group's tokens as soon as it is in neither dict
        self._faulty: list[StoredGroup] = []
        self._probes: dict[int, list[Ref]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._error: Exception | None = None
        self._open = False  # to launches
        self._num_lost_batches = 0
        self._idle_since: float | None = None
        self._idle_seconds = 0.0
        engines.on_change, prompts.on_ready = self._changed.set, self._go_on

    async def next_batch(self) -> list[StoredGroup]:
        """Waits for a step's groups; none means that the run is over."""
        self._idle_seconds, self._idle_since = 0.0, None  # the time between two steps belongs to neither
        self._open = True
        while True:
            if self._error:
                raise self._error
            if not self._engines.available:
                await self._engines.recover()
            self._changed.clear()
            self._launch()
            if (keys := self.policy.take_batch()) is not None:
                self._free()
                return [self.kept[key] for key in keys]
            await self._changed.wait()

    async def fetch(self, groups: Sequence[StoredGroup]) -> list[ScoredGroup]:
        """Those that have not been lost."""
        left = await asyncio.to_thread(dict, self._rewards.read_those_left(dict(enumerate(groups))))
        return list(left.values())

    async def drain_faulty(self) -> list[ScoredGroup]:
        """The groups since the last call that had the first fault of some kind, whatever their fate."""
        groups, self._faulty = self._faulty, []
        return await self.fetch(groups) if groups else []

    def restore(self, groups: dict[int, StoredGroup]) -> None:
        """Takes a checkpoint's groups. Any that were lost before it could hold them are generated again."""
        self.kept = groups
        self._generate_again(set(self.policy.kept) - groups.keys())

    async def replace_lost(self, error: ActorLost) -> None:
        """A batch was returned, since some of its tokens were gone. So may those of other groups be."""
        self._num_lost_batches += 1
        if self._num_lost_batches >= MAX_LOST_BATCHES:
            raise RunError(f"Giving up: one step's groups were lost {MAX_LOST_BATCHES} times. The last time: {error}.")
        groups = dict(self.kept)
        left = await asyncio.to_thread(set, (key for key, _ in self._rewards.read_those_left(groups)))
        self._generate_again((groups.keys() - left).intersection(self.policy.kept))

    def advance(self, version: int) -> list[Outcome]:
        """The engines hold this version. Returns what became of the groups since the last one."""
        self.policy.weights_updated(version)
        self._num_lost_batches = 0
        self._free()
        return self.policy.drain_outcomes()

    def abort(self) -> None:
        """Ends whatever is in flight, on the engines too."""
        self._open = False
        for task in self._tasks:
            task.cancel()

    def close(self) -> list[Outcome]:
        self.policy.close()
        return self.policy.drain_outcomes()

    def metrics(self) -> Metrics:
        self._note_idleness()
        return {"time/engines_idle": self._idle_seconds}

    def _launch(self) -> None:
        self.policy.available = set(self._engines.available)
        for launch in self.policy.launches():
            self._tasks.add(asyncio.create_task(self._run(launch)))
        self._note_idleness()

    def _go_on(self) -> None:
        try:
            if self._open and not self._error:
                self._launch()
        except Exception as error:  # for `next_batch` to raise, where the run can still be saved
            self._error = error
        self._changed.set()

    async def _run(self, launch: Launch) -> None:
        try:
            await self._generate_and_score(launch)
        except Exception as error:
            self._error = self._error or error
        self._tasks.discard(asyncio.current_task())
        self._go_on()

    async def _generate_and_score(self, launch: Launch) -> None:
        key, policy = launch.key, self.policy
        earlier = self._probes.pop(key, [])
        try:
            generated = await self._teachers.teach(await self._engines.generate(launch.engine, launch.request))
            parts = [*earlier, generated]
            summary, self.kept[key] = await self._rewards.score(parts)
        except ActorLost:
            return policy.lost(key)
        except Refused:
            return policy.refused(key)
        if summary.has_new_fault:
            self._faulty.append(self.kept[key])
        policy.finished(key, summary)
        if policy.is_running(key):
            self._probes[key] = parts
        if not policy.is_kept(key):
            del self.kept[key]

    def _generate_again(self, keys: set[int]) -> None:
        if keys:
            notices.GROUPS_LOST(count=len(keys))
        for key in sorted(keys, reverse=True):  # each goes to the front
            self.policy.lost(key)
        self._free()

    def _free(self) -> None:
        self.kept = {key: self.kept[key] for key in self.policy.kept}

    def _note_idleness(self) -> None:
        now = time.monotonic()
        if self._idle_since is not None:
            self._idle_seconds += now - self._idle_since
        self._idle_since = None if self._tasks else now
