"""Scores each group as it arrives, and says whether it has a gradient. `rayrl check` uses it without Ray."""

import asyncio
import os
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

from rayrl.config.reward import RewardConfig
from rayrl.errors import RunError
from rayrl.notices import WarnOnce
from rayrl.records import GroupSummary, RolloutGroup, ScoredGroup
from rayrl.rewards import shipping
from rayrl.rewards.calling import ONE_AT_A_TIME, Group
from rayrl.rewards.combining import combine, without_need_of_scores
from rayrl.rewards.groups import group_of, joined, without_turn_rewards
from rayrl.rewards.plan import EPISODE, Reward, RewardPlan
from rayrl.rewards.results import Failure, Result, Score, failed

from .pool import Call, WorkerPool

MIN_FAILED_GROUPS = 3  # one bad row must not stop a run, however large its group


class Scorer:
    def __init__(
        self,
        plan: RewardPlan,
        config: RewardConfig,
        *,
        max_new_tokens: int,
        eval_max_new_tokens: int | None = None,
        max_steps: int | None = None,
        device: str = "cpu",
    ) -> None:
        self._plan, self._config, self._max_steps, self._device = plan, config, max_steps, device
        self._max_new_tokens, self._eval_max_new_tokens = max_new_tokens, eval_max_new_tokens or max_new_tokens
        self._filter: Callable[[ScoredGroup], object] | None = None
        self._requests = Allowance(config.requests_per_actor)
        num_workers = config.num_workers or min(max(len(os.sched_getaffinity(0)) // 4, 2), 8)
        self._pool = WorkerPool(plan.where(in_episode=False), num_workers, config.max_memory_gb, config.max_concurrent)
        self._models: dict[Reward, Batcher] = {}
        self._failed_groups: Counter[str] = Counter()  # in a row, by function
        self._failed_completions: Counter[str] = Counter()
        self._warn_once = WarnOnce()

    async def start(self) -> None:
        try:
            if self._plan.filter:
                self._plan.prepare_imports()
                self._filter = shipping.load(self._plan.filter, self._plan.home)
            await self._pool.start()
            for reward in self._plan.where(in_episode=False).rewards:
                if reward.source is None:
                    self._models[reward] = await asyncio.to_thread(self._load_model, reward)
        except BaseException:
            await self.close()
            raise

    async def score(self, *parts: RolloutGroup, evaluation: bool = False) -> tuple[GroupSummary, ScoredGroup]:
        """`parts` are completions of one prompt, joined in order. Evaluation has no length penalties and no judge."""
        rollout = joined(parts)
        prompt = rollout.prompt
        rewards = [each for each in self._plan.in_use(evaluation) if prompt.source in (each.sources or [prompt.source])]
        is_needed = self._plan.needs_scores
        if any(reward.style == "judge" for reward in rewards):  # it takes the place of the environment's rewards
            rollout = without_turn_rewards(rollout)
        if is_needed and all(reward.shaping for reward in rewards):
            self._warn_once(
                ("source", prompt.source), f"reward.sources leaves no reward for the rows of {prompt.source}."
            )
        summary, scored = combine(
            rollout,
            await self._outcomes(rollout, rewards, self._eval_max_new_tokens if evaluation else self._max_new_tokens),
            max_new_tokens=self._max_new_tokens,
            overlong_buffer=0 if evaluation else self._config.overlong_buffer,
            missing_eos_penalty=0.0 if evaluation else self._config.missing_eos_penalty,
        )
        if not is_needed:
            summary, scored = without_need_of_scores(summary, scored)
        if self._plan.keeps_flat and any(reward is not None for reward in scored.rewards):
            summary = replace(summary, keep=True)
        if summary.verdict == "failed" and not (summary.failures or rollout.results) and prompt.answer is None:
            self._warn_once("no answer", f"No reward applies to row {prompt.id} of {prompt.source}: it has no answer.")
        if summary.verdict == "failed" and not summary.failures and rollout.results:
            message = f"Episodes of row {prompt.id} of {prompt.source} got no score, from their own code or a reward."
            self._warn_once("no score", f"{message} An agent that meets a limit must catch the error to give one.")
        if self._filter and not evaluation and (summary.keep or summary.verdict != "failed"):
            try:
                shown = scored if summary.verdict == "unscored" else scored.only_scored()
                summary = replace(summary, keep=bool(await asyncio.to_thread(self._filter, shown)))
            except Exception as error:
                raise RunError(
                    f"The filter failed on row {prompt.id} of {prompt.source}:\n{failed(error).detail}"
                ) from None
        return summary, scored

    async def close(self) -> None:
        self._pool.close()
        self._models.clear()

    async def _outcomes(self, rollout: RolloutGroup, rewards: list[Reward], limit: int) -> dict[Reward, list[Result]]:
        """No function sees an episode that failed."""
        row = f"row {rollout.prompt.id} of {rollout.prompt.source}"
        own = rollout.results or ({},) * len(rollout.completions)
        lost = [results.get(EPISODE) for results in own]
        if rollout.results:
            self._watch_failures("The episode", [failure or Score(None) for failure in lost], row)
        places = [place for place, failure in enumerate(lost) if failure is None]
        found = {
            r: [own[place].get(r.name, Score(None)) for place in places] for r in rewards if r.in_episode or not places
        }
        if others := [reward for reward in rewards if reward not in found]:
            group = group_of(rollout, places, limit, self._max_steps)
            found |= await self._run_functions(group, [reward for reward in others if reward.source is not None])
            found |= {reward: await self._models[reward].score(group) for reward in others if reward.source is None}
        outcomes = {}
        for reward, results in found.items():
            if results:
                self._watch_failures(f"The reward {reward.name}", results, row)
            by_place = dict(zip(places, results, strict=True))
            outcomes[reward] = [failure or by_place[place] for place, failure in enumerate(lost)]
        return outcomes

    def _load_model(self, reward: Reward) -> "Batcher":
        from rayrl.rewards.models import ModelJudge, RewardModel

        return Batcher((ModelJudge if reward.style == "judge" else RewardModel)(self._config, self._device).score)

    async def _run_functions(self, group: Group, rewards: list[Reward]) -> dict[Reward, list[Result]]:
        everyone = tuple(range(len(group.completions)))
        singly = [(index,) for index in everyone]
        limit = self._requests.limit or len(everyone)
        allowed = [everyone[start : start + limit] for start in range(0, len(everyone), limit)]
        calls = [
            (reward, part)
            for reward in rewards
            for part in (
                singly if not reward.whole_groups else allowed if reward.style in ONE_AT_A_TIME else [everyone]
            )
        ]
        outcomes = await self._run(group, calls)
        # When a call on a whole group fails, calls on each completion find the one that is to blame.
        again = [r for r in rewards if r.whole_groups and r.style != "judge" and _call_failed(outcomes[r])]
        for reward in again:
            message = f"A call of the reward {reward.name} failed; such a group is scored one completion at a time."
            self._warn_once((reward.name, "split"), message)
        return outcomes | await self._run(group, [(reward, part) for reward in again for part in singly])

    async def _run(self, group: Group, calls: list[Call]) -> dict[Reward, list[Result]]:
        outcomes: dict[Reward, list[Result]] = {}
        async with self._requests.taking(max(map(_num_requests, calls), default=0)):
            answers = await self._pool.run(group, calls)
        for (reward, _), results in zip(calls, answers, strict=True):
            outcomes.setdefault(reward, []).extend(results)
        return outcomes

    def _watch_failures(self, name: str, results: list[Result], row: str) -> None:
        for result in results:
            if isinstance(result, Score) and result.notice:
                self._warn_once((name, "notice"), f"{name}, on {row}: {result.notice}")
        failures = [result for result in results if isinstance(result, Failure)]
        for failure in failures:
            message = f"{name} failed on {row} ({failure.kind}). Such scores are left out and counted."
            self._warn_once((name, failure.kind), f"{message}\n{failure.detail}")
        if len(failures) < len(results):
            self._failed_groups[name] = self._failed_completions[name] = 0
            return
        self._failed_groups[name] += 1
        self._failed_completions[name] += len(failures)
        count = self._failed_completions[name]
        if count >= self._config.max_failures and self._failed_groups[name] >= MIN_FAILED_GROUPS:
            raise RunError(
                f"{name} failed on {count} completions in a row, last on {row} ({failures[-1].kind}).\n"
                f"{failures[-1].detail}"
            )


def _call_failed(results: list[Result]) -> bool:
    """A list of the wrong length is not tried again: for one completion, it could be right by accident."""
    return len(results) > 1 and all(isinstance(result, Failure) and result.kind != "invalid" for result in results)


def _num_requests(call: Call) -> int:
    """The most that a call is taken to have under way: a judge asks about each pair in both orders."""
    reward, count = call[0], len(call[1])
    if reward.style == "judge":
        return count * (count - 1) if reward.is_async else 1
    return count * reward.is_async


class Allowance:
    """Hands out up to `limit` of something, first come first served. Who wants more than that gets it all."""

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


class Batcher:
    """Runs a model in a thread, on all the groups that arrived while it was busy."""

    def __init__(self, score: Callable[[list[Group]], list[list[Result]]]) -> None:
        self._score = score
        self._turn = asyncio.Lock()
        self._waiting: list[tuple[Group, list[Result]]] = []

    async def score(self, group: Group) -> list[Result]:
        outcomes: list[Result] = []
        self._waiting.append((group, outcomes))
        await asyncio.shield(self._fill(outcomes))  # the others in a batch need it even if this caller is cancelled
        return outcomes

    async def _fill(self, outcomes: list[Result]) -> None:
        async with self._turn:
            if not outcomes:
                batch, self._waiting = self._waiting, []
                results = await asyncio.to_thread(self._attempt, [group for group, _ in batch])
                for (_, own), result in zip(batch, results, strict=True):
                    own.extend(result)

    def _attempt(self, groups: list[Group]) -> list[list[Result]]:
        try:
            return self._score(groups)
        except Exception as error:
            if len(groups) == 1:
                return [[failed(error)] * len(groups[0].completions)]
        return [self._attempt([group])[0] for group in groups]
