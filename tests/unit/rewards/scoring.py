"""Builds groups, and scores them in a reward actor with real workers."""

import asyncio
from contextlib import asynccontextmanager

import numpy as np

from rayrl.actors.reward.scorer import Scorer
from rayrl.config.reward import RewardConfig
from rayrl.records import Completion, Prompt, RolloutGroup
from rayrl.rewards import prepare_rewards

MAX_NEW_TOKENS = 20


def group(*texts, lengths=None, version=0, **prompt):
    fields = {"id": 7, "epoch": 0, "token_ids": (1,), "text": "<u>Q<a>", "content": "Q", "answer": "4"}
    completions = tuple(
        Completion(
            np.arange(length, dtype=np.int32),
            np.zeros(length, np.float32),
            np.ones(length, bool),
            text,
            "length" if length == MAX_NEW_TOKENS else "stop",
            first_version=version,
        )
        for text, length in zip(texts, lengths or [2] * len(texts), strict=True)
    )
    return RolloutGroup(Prompt(**fields | prompt), completions)


@asynccontextmanager
async def running(functions=None, pairwise=None, **options):
    config = RewardConfig(**{"num_workers": 1} | options)
    actor = Scorer(prepare_rewards(config, functions, pairwise), config, max_new_tokens=MAX_NEW_TOKENS)
    await actor.start()
    try:
        yield actor
    finally:
        await actor.close()


def summaries(groups, functions=None, pairwise=None, evaluation=False, **options):
    async def main():
        async with running(functions, pairwise, **options) as actor:
            return await asyncio.gather(*(actor.score(each, evaluation=evaluation) for each in groups))

    return [summary for summary, _ in asyncio.run(main())]
