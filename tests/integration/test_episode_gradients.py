"""Real episodes of a tiny model, through the real learner, against the calls as the sampler recorded them."""

import asyncio
import functools
import statistics

import pytest
import torch

from rayrl.device import CPU
from rayrl.seeds import derive_seed
from tests import reference
from tests.integration.episodes import forgetful_agent, found_the_cup, look, running
from tests.integration.learner_cases import make_config, train_step
from tests.integration.stack import plain_model
from tests.tiny_agent import APPENDS, REWRITES

CASES = {
    "appends": (APPENDS, {"tools": [look], "rewards": found_the_cup}),
    "rewrites": (REWRITES, {"tools": [look], "rewards": found_the_cup}),
    "edits": (APPENDS, {"agent": forgetful_agent}),
}
GROUP_SIZE = 4


@functools.cache
def played(folder, case):
    """The scored groups, and for each of their episodes its calls: what was read, what was written."""
    model, (template, given) = plain_model(folder), CASES[case]

    @torch.no_grad()
    def write(request):
        ids, logprobs, generator = [], [], torch.Generator().manual_seed(request.seed)
        while ids[-1:] != [2] and len(ids) < request.max_new_tokens:
            row = model(torch.tensor([[*request.prompt.token_ids, *ids]])).logits[0, -1].log_softmax(-1)
            ids.append(int(row.exp().multinomial(1, generator=generator)))
            logprobs.append(float(row[ids[-1]]))
        return ids, logprobs

    async def main():
        async with running(folder, write, {"data.chat_template": template, "agent.max_turns": 5}, **given) as run:
            groups = [(await run.group(row, GROUP_SIZE, seed=row)).scored for row in range(2)]
            return groups, {request.seed: (request.prompt.token_ids, ids) for request, ids, _ in run.calls}

    groups, calls = asyncio.run(main())
    seeds = [[derive_seed(row, place) for place in range(GROUP_SIZE)] for row in range(2)]
    return groups, [
        [[calls[key] for n in range(5) if (key := derive_seed(seed, n)) in calls] for seed in row] for row in seeds
    ]


@pytest.mark.parametrize(
    ("num_ranks", "options"),
    [(1, {"learner.micro_batch_tokens": 9999}), (2, {"learner.zero_stage": 3, "learner.micro_batch_tokens": 200})],
)
@pytest.mark.parametrize("case", CASES)
def test_the_gradient_is_that_of_the_calls(rank_pool, tiny_agent, case, num_ranks, options):
    groups, calls = played(tiny_agent, case)
    outcome = rank_pool(num_ranks, CPU).run(train_step, make_config(tiny_agent, "grpo", options), groups)[0]

    model, losses = reference.load(tiny_agent), []
    for group, episodes in zip(groups, calls, strict=True):
        mean, spread = statistics.mean(group.rewards), statistics.stdev(group.rewards)
        for reward, episode in zip(group.rewards, episodes, strict=True):
            logprobs = [reference.distributions(model, read, ids)[range(len(ids)), ids] for read, ids in episode]
            losses.append(-(reward - mean) / (spread + 1e-6) * torch.cat(logprobs).mean())
    assert reference.relative_error(outcome.gradient, reference.gradient(sum(losses) / len(losses), model)) < 1e-5
    assert outcome.metrics["policy/logprob_gap"] < 1e-5

    assert sum(len(episode) >= 3 for episodes in calls for episode in episodes) >= 3
    branches = [offset for group in groups for each in group.completions for offset, _ in each.branches if offset]
    assert bool(branches) == (case != "appends")
    if num_ranks == 1:  # whatever several calls read is computed once
        mixed = [episodes for group, episodes in zip(groups, calls, strict=True) if len(set(group.rewards)) > 1]
        read = [(*prompt, *ids[:-1]) for episodes in mixed for episode in episodes for prompt, ids in episode]
        assert outcome.metrics["train/tokens_computed"] <= len({ids[: n + 1] for ids in read for n in range(len(ids))})
