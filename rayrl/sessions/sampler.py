"""Samples and scores the prompts that a loop gives, outside the stream of rollouts."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from rayrl import notices
from rayrl.cluster.engines import EngineWorkerGroup
from rayrl.data import json_codec
from rayrl.data.given_prompts import as_list_of_prompts
from rayrl.errors import ActorLost, Excluded, Refused, RunError, UserError
from rayrl.prepare.preflight import Prepared
from rayrl.records import Prompt
from rayrl.rewards.rows import row_problem
from rayrl.sampling import MAX_LAUNCHES
from rayrl.seeds import derive_seed

from .handles import Group
from .wiring import Cluster

T = TypeVar("T")
MAX_HELD_OUT = 1000  # prompts in a row


class Sampler:
    def __init__(self, ready: Prepared, cluster: Cluster) -> None:
        self._ready, self._config, self._cluster = ready, ready.config, cluster
        self._once = notices.Once()
        self.begin_step()

    def begin_step(self) -> None:
        """A seed follows from the step and the prompt's number in it, so a resumed run samples the same."""
        self._numbers = itertools.count()

    def read(self, prompts: Any) -> list[Prompt]:
        self._require_engines("sample")
        return [self._prompt(each, next(self._numbers)) for each in as_list_of_prompts(prompts)]

    async def sample(self, prompts: Sequence[Prompt], n: int, step: int) -> list[Group]:
        cluster = self._cluster

        async def generate(prompt: Prompt, engine: int) -> Group:
            seed = derive_seed(self._config.seed, "sample", step, prompt.id)
            request = replace(self._config.sampling.request(prompt, n, seed), urgent=True)
            try:
                ref = await cluster.teachers.teach(await cluster.engines.generate(engine, request))
            except Refused as error:
                raise RunError(f"An engine refused the prompt {prompt.content!r:.80}: {error}") from None
            return Group(prompt, metadata=await cluster.rewards.describe(ref), ref=ref)

        groups = await on_engines(cluster.engines, generate, prompts)
        if lost := [prompt for prompt, group in zip(prompts, groups, strict=True) if group is None]:
            raise RunError(
                f"An actor was lost each of the {MAX_LAUNCHES} times that {lost[0].content!r:.80} was sampled."
            )
        return [group for group in groups if group]

    async def score(self, groups: Sequence[Group]) -> list[Group]:
        """Scores those that have not been, and returns them."""
        self._require_engines("score")
        rewards, groups = self._ready.rewards, [group for group in dict.fromkeys(groups) if group._summary is None]
        if not (rewards and rewards.rewards):
            raise UserError("This run has no reward to score with: pass `rewards`, or set reward.functions.")
        for group in groups:
            if problem := row_problem(rewards, group.prompt):
                raise UserError(
                    f"The prompt {group.prompt.content!r:.80} cannot be scored, because {problem}. To give a prompt "
                    'its ground truth and columns, sample a row such as {"prompt": ..., "answer": ...}.'
                )
        results = await _all(self._cluster.rewards.score([group._stored()]) for group in groups)
        for group, result in zip(groups, results, strict=True):
            group._summary, group._metadata, group._ref = result
            group._record, group.rewards = None, list(result[0].rewards)
        return list(groups)

    def chooser(self, next_prompt: Callable[[], Any] | None) -> Callable[[int], Prompt | None] | None:
        """Returns what gives the rollouts their prompts, by number, in place of the data."""
        if next_prompt is None:
            if self._ready.data.train is None:
                raise UserError("rollouts has no prompts: set data.path, pass a dataset, or give it `next_prompt`.")
            return None
        self._require_engines("give `next_prompt`")
        if not callable(next_prompt):
            raise UserError(
                "rollouts takes a function that returns the next prompt. Give fixed prompts as the run's `dataset`, "
                "whose position is saved with each checkpoint."
            )
        return partial(self._choose, next_prompt)

    def _choose(self, next_prompt: Callable[[], Any], id: int) -> Prompt | None:
        for _ in range(MAX_HELD_OUT):
            try:
                if (given := next_prompt()) is None:
                    return None
                prompt = self._prompt(given, id, to_train_on=True)
            except SystemExit as error:  # it would end the event loop, and with it the chance to save
                raise RunError(f"next_prompt called exit({error.code!r}). To end the rollouts, return None.") from error
            except Excluded as reason:
                self._once(
                    notices.ROW_SKIPPED, where=f"The loop's prompt {given!r:.80}, and any like it,", reason=reason
                )
                continue
            try:
                json_codec.encode(dict(prompt.columns))
            except TypeError as error:
                raise UserError(f"A checkpoint must be able to hold the rows of next_prompt, but {error}.") from None
            return prompt
        raise UserError(f"The last {MAX_HELD_OUT} prompts of next_prompt were all in an evaluation set, or left out.")

    def _prompt(self, given: Any, id: int, to_train_on: bool = False) -> Prompt:
        prompt, limit = self._ready.data.prompts.read(given, id, to_train_on), self._config.longest_prompt
        if len(prompt.token_ids) > limit:
            raise UserError(
                f"A prompt has {len(prompt.token_ids):,} tokens, and the engines were started with room for {limit:,}. "
                "Set data.max_prompt_tokens to the longest that may come."
            )
        if self._ready.agent and prompt.messages is None:
            raise UserError("An episode begins with messages, so its prompt cannot be token ids.")
        return prompt

    def _require_engines(self, what: str) -> None:
        if not self._ready.objective.algorithm.online:
            raise UserError(
                f"algo {self._config.algo} starts no engines, so its loop cannot {what}. Use an online algo, such as "
                "grpo: forward_backward takes sft_loss there too."
            )


async def on_engines(
    engines: EngineWorkerGroup, work: Callable[[Prompt, int], Awaitable[T]], prompts: Sequence[Prompt]
) -> list[T | None]:
    """Runs `work` for every prompt at once, spread over the engines, and again where an actor is lost. The result is
    None for a prompt that lost one MAX_LAUNCHES times."""
    results: dict[int, T] = {}

    async def attempt(row: int, engine: int) -> None:
        with suppress(ActorLost):
            results[row] = await work(prompts[row], engine)

    for _ in range(MAX_LAUNCHES):
        if missing := [row for row in range(len(prompts)) if row not in results]:
            await engines.recover()
            await _all(map(attempt, missing, itertools.cycle(sorted(engines.available))))
    return [results.get(row) for row in range(len(prompts))]


async def _all(work: Iterable[Awaitable[T]]) -> list[T]:
    """Awaits all of it. An error cancels the rest."""
    tasks = list(map(asyncio.ensure_future, work))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
