"""Runs the reward functions on a group, in the workers. When a call fails, it finds the completions that caused it."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

from rayrl import notices
from rayrl.config.reward import RewardConfig
from rayrl.rewards.results import Failure, Result
from rayrl.rewards.signatures import ONE_AT_A_TIME
from rayrl.rewards.spec import Reward, RewardSpec
from rayrl.rewards.view import GroupView

from .pool import Lost, RewardCall, RewardWorkerPool

Indices = tuple[int, ...]
Results = dict[int, Result]  # by the completion's index


class Functions:
    def __init__(self, spec: RewardSpec, config: RewardConfig, once: Callable[..., None]) -> None:
        num_workers = config.num_workers or min(max(len(os.sched_getaffinity(0)) // 4, 2), 8)
        self._pool = RewardWorkerPool(spec, num_workers, config.max_memory_gb, config.max_concurrent)
        self._requests = Allowance(config.requests_per_actor)
        self._once = once

    async def start(self) -> None:
        await self._pool.start()

    def close(self) -> None:
        self._pool.close()

    async def score(self, group: GroupView, rewards: Sequence[Reward]) -> dict[Reward, list[Result]]:
        everyone = tuple(range(len(group.completions)))
        outcomes = await self._call_once(group, rewards)
        for reward, results in outcomes.items():
            if reward.style not in ONE_AT_A_TIME:
                again = await self._without_culprits(group, reward, results) if _call_failed(results) else {}
            else:
                again = await self._again_if_in_doubt(group, reward, results) if reward.is_async else {}
            outcomes[reward] = [again.get(index, results[index]) for index in everyone]
        return outcomes

    async def _call_once(self, group: GroupView, rewards: Sequence[Reward]) -> dict[Reward, list[Result]]:
        """Calls every reward on the group. A failure here may be caused by another completion, or another group."""
        everyone = tuple(range(len(group.completions)))
        calls = [RewardCall(reward, part) for reward in rewards for part in self._parts(reward, everyone)]
        outcomes: dict[Reward, list[Result]] = {}
        for call, results in zip(calls, await self._run(group, calls, may_overlap=True), strict=True):
            outcomes.setdefault(call.reward, []).extend(results)
        return outcomes

    def _parts(self, reward: Reward, indices: Indices) -> list[Indices]:
        if reward.style not in ONE_AT_A_TIME:
            return [indices]
        return self._as_allowed(indices) if reward.is_async else [(index,) for index in indices]

    def _as_allowed(self, indices: Indices) -> list[Indices]:
        size = self._requests.limit or len(indices) or 1
        return [indices[start : start + size] for start in range(0, len(indices), size)]

    async def _again_if_in_doubt(self, group: GroupView, reward: Reward, results: list[Result]) -> Results:
        """Retries the lost or late calls of an async function of one completion.
        They shared a worker, and so may have held each other up."""
        is_shared = self._pool.runs_concurrently(reward)
        lost = tuple(i for i, each in enumerate(results) if isinstance(each, Lost) and (is_shared or len(results) > 1))
        late = tuple(i for i, each in enumerate(results) if is_shared and _timed_out(each) and i not in lost)
        return await self._singly(group, reward, late, at_once=True) | await self._singly(group, reward, lost)

    async def _without_culprits(self, group: GroupView, reward: Reward, results: list[Result]) -> Results:
        """Rescores a group whose call failed, without the completions that cause the failure. The function may compare
        completions, so smaller calls only find them, and the scores come from one call on all the
        others."""
        everyone, first = tuple(range(len(results))), results[0]
        assert isinstance(first, Failure)
        is_in_doubt = self._pool.runs_concurrently(reward) and (isinstance(first, Lost) or _timed_out(first))
        if len(everyone) == 1 or (reward.style == "judge" and first.kind != "error"):
            return await self._together(group, reward, everyone) if is_in_doubt else {}
        self._once(notices.CALLING_AGAIN, reward.name, reward=reward.name, kind=first.kind)
        if reward.style != "judge":
            alone = await self._singly(group, reward, everyone, at_once=not isinstance(first, Lost))
            rest = tuple(index for index in everyone if not _call_failed([alone[index]]))
            if len(rest) == 1 or (not rest and first.kind in ("timeout", "outage")):
                return alone
            # Each of them took up to the time limit alone.
            patient = replace(reward, timeout=reward.timeout * len(rest)) if _timed_out(first) else reward
            if rest and not _call_failed([*(found := await self._together(group, patient, rest)).values()]):
                return alone | found
        culprits = await self._culprits_by_pairs(group, reward, everyone)
        rest = tuple(index for index in everyone if index not in culprits)
        return culprits | (await self._together(group, reward, rest) if rest else {})

    async def _culprits_by_pairs(self, group: GroupView, reward: Reward, everyone: Indices) -> Results:
        """Finds the completions that make a function fail by calling it on pairs.
        A list of one does not test every function: some refuse it, or return at once."""
        culprits: Results = {}
        for index in everyone:
            partner = (index + 1) % len(everyone)
            found = await self._together(group, reward, tuple(sorted((index, partner))))
            if not _call_failed([*found.values()]):
                break
            culprits[index] = found[index]
        else:
            return culprits
        others = [other for other in everyone if other not in (index, partner)]
        pairs = await asyncio.gather(*(self._together(group, reward, tuple(sorted((index, i)))) for i in others))
        return {i: found[i] for i, found in zip(others, pairs, strict=True) if _call_failed([*found.values()])}

    async def _singly(self, group: GroupView, reward: Reward, indices: Indices, at_once: bool = False) -> Results:
        """Scores each completion in its own call: side by side in one worker if `at_once` and the function is async,
        else in a worker each."""
        found: Results = {}
        for part in self._as_allowed(indices) if at_once and reward.is_async else ():
            [results] = await self._run(group, [RewardCall(reward, part, singly=True)])
            if len(part) == 1 or not isinstance(results[0], Lost):
                found |= zip(part, results, strict=True)
        for own in await asyncio.gather(*(self._together(group, reward, (i,)) for i in indices if i not in found)):
            found |= own
        return found

    async def _together(self, group: GroupView, reward: Reward, indices: Indices) -> Results:
        [results] = await self._run(group, [RewardCall(reward, indices)])
        return dict(zip(indices, results, strict=True))

    async def _run(self, group: GroupView, calls: list[RewardCall], may_overlap: bool = False) -> list[list[Result]]:
        async with self._requests.taking(max(map(_num_requests, calls), default=0)):
            return await self._pool.run(group, calls, may_overlap)


def _timed_out(result: Result) -> bool:
    return isinstance(result, Failure) and result.kind == "timeout"


def _call_failed(results: list[Result]) -> bool:
    """Tells whether a whole call failed. A list of the wrong length does not count, and is not tried again: for fewer
    completions, it could be right by accident."""
    return all(isinstance(result, Failure) and result.kind != "invalid" for result in results)


def _num_requests(call: RewardCall) -> int:
    """Estimates the most requests that a call has in flight. A judge asks about each pair in both orders."""
    reward, count = call.reward, len(call.indices)
    if reward.style == "judge":
        return count * (count - 1) if reward.is_async else 1
    return count * reward.is_async


class Allowance:
    """Hands out up to `limit` permits, first come first served. A caller that wants more gets them all."""

    def __init__(self, limit: int | None) -> None:
        self.limit = limit
        self._turn, self._free = asyncio.Lock(), asyncio.Semaphore(limit or 0)

    @asynccontextmanager
    async def taking(self, count: int) -> AsyncIterator[None]:
        async with AsyncExitStack() as taken:
            if count := min(count, self.limit or 0):
                async with self._turn:
                    for _ in range(count):
                        await taken.enter_async_context(self._free)
            yield
