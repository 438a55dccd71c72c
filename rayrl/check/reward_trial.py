"""Scores gold answers and a wrong one in the real reward actor, to show whether the rewards can tell them apart."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from rayrl.config.reward import RewardConfig
from rayrl.errors import RunError, UserError
from rayrl.notices import logger
from rayrl.records import Completion, Prompt, RolloutGroup
from rayrl.rewards import RewardPlan

if TYPE_CHECKING:
    from actors.reward.scorer import Scorer
else:
    from rayrl.actors.reward.scorer import Scorer


# A reward looks for the answer in a form of its own, so these are tried in turn.
FORMS = ("{}", "\\boxed{{{}}}", "final_answer: {}", "#### {}", "Answer: {}", "<answer>{}</answer>")
WRONG_ANSWER = "918273645"


@dataclass(frozen=True)
class Trial:
    """One reward's scores of one form, by prompt."""

    form: str
    gold: tuple[float | None, ...]
    wrong: tuple[float | None, ...]
    applies: tuple[bool, ...]

    @property
    def misses(self) -> list[int]:
        """The prompts whose gold answer does not beat the wrong one."""
        pairs = enumerate(zip(self.gold, self.wrong, strict=True))
        return [
            index for index, (gold, wrong) in pairs if self.applies[index] and (gold is None or gold <= (wrong or 0))
        ]


def try_rewards(
    plan: RewardPlan, config: RewardConfig, prompts: Sequence[Prompt], tokenizer: Any, max_new_tokens: int
) -> Iterator[str]:
    rewards = tuple(reward for reward in plan.rewards if reward.source is not None and reward.style != "judge")
    answered = [prompt for prompt in prompts if prompt.answer is not None]
    to_separate = [reward.name for reward in rewards if answered and not reward.shaping]
    prompts = answered or prompts
    yield f"\nRewards, as means over {len(prompts)} rows:"
    for reward in plan.rewards:
        if reward not in rewards:
            yield f"  {reward.name}: not tried, since it is a model or a judge"
    if not rewards:
        return
    actor = Scorer(replace(plan, rewards=rewards), config, max_new_tokens=max_new_tokens)
    try:
        trials = asyncio.run(_best_trials(actor, prompts, tokenizer, to_separate))
    except RunError as error:
        raise UserError(str(error)) from None

    for reward in rewards:
        if not (trial := trials.get(reward.name)):
            yield f"  {reward.name}: not tried, since reward.sources gives it none of these rows"
            continue
        if answered:
            shape = trial.form.format("ANSWER")
            yield f"  {reward.name}: gold {_mean(trial.gold)}, wrong {_mean(trial.wrong)}, written as `{shape}`"
        else:
            yield f"  {reward.name}: {_mean(trial.wrong)} for a made-up completion; the rows have no gold answer"
        if reward.name in to_separate and trial.misses:
            first = prompts[trial.misses[0]]
            logger.warning(
                f"Under {reward.name}, {len(trial.misses)} of {len(prompts)} gold answers score no better than a wrong "
                f"one, such as {first.answer!r} in row {first.id} of {first.source}. Check data.answer_column and the "
                "form that the reward expects."
            )


async def _best_trials(
    actor: Scorer, prompts: Sequence[Prompt], tokenizer: Any, to_separate: Sequence[str]
) -> dict[str, Trial]:
    """For each reward, the first form with the fewest misses."""
    best: dict[str, Trial] = {}
    await actor.start()
    try:
        for form in FORMS:
            rows = [(await actor.score(_group(p, form, tokenizer), evaluation=True))[1].details for p in prompts]
            for name in set().union(*rows):
                gold, wrong = zip(*(row.get(name, (None, None)) for row in rows), strict=True)
                trial = Trial(form, gold, wrong, tuple(name in row for row in rows))
                best[name] = min(best.get(name, trial), trial, key=lambda each: len(each.misses))
            if not any(best[name].misses for name in to_separate if name in best):
                break
    finally:
        await actor.close()
    return best


def _group(prompt: Prompt, form: str, tokenizer: Any) -> RolloutGroup:
    gold = prompt.answer[0] if isinstance(prompt.answer, list) and prompt.answer else prompt.answer
    completions = []
    for text in (form.format(WRONG_ANSWER if gold is None else gold), form.format(WRONG_ANSWER)):
        ids = np.array(tokenizer.encode(text, add_special_tokens=False), dtype=np.int32)
        completions.append(Completion(ids, np.zeros(len(ids), np.float32), np.ones(len(ids), bool), text))
    return RolloutGroup(prompt, tuple(completions))


def _mean(scores: Sequence[float | None]) -> str:
    known = [score for score in scores if score is not None]
    return f"{fmean(known):.3g}" if known else "no score"
