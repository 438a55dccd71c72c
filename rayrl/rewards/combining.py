"""From each function's outcomes to a group's scores, rewards and verdict."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from rayrl.records import GroupSummary, RolloutGroup, ScoredGroup, Verdict, episode_metrics

from .plan import Reward
from .results import Failure, Result, Score


def overlong_penalty(length: int, max_new_tokens: int, buffer: int) -> float:
    """DAPO's soft penalty: 0 up to `buffer` tokens before the limit, then falling to -1 at the limit."""
    return max(-1.0, min(0.0, (max_new_tokens - buffer - length) / buffer))


def is_flat(scores: Sequence[float]) -> bool:
    """Equal but for float32 rounding, which standardising would blow up into advantages."""
    return math.isclose(min(scores), max(scores), rel_tol=1e-6, abs_tol=1e-7)


def combine(
    group: RolloutGroup,
    outcomes: dict[Reward, list[Result]],
    *,
    max_new_tokens: int,
    overlong_buffer: int,
    missing_eos_penalty: float,
) -> tuple[GroupSummary, ScoredGroup]:
    lengths = tuple(completion.length for completion in group.completions)
    truncated = [completion.finish_reason == "length" for completion in group.completions]
    scores: list[float | None] = [None] * len(lengths)
    rewards = list(scores)
    details = {reward.name: list(scores) for reward in outcomes}
    notes: list[dict[str, str]] = [{} for _ in lengths]
    failures: Counter[str] = Counter()
    judged, full_marks = [], []  # of the completions that have a score

    for index, completion in enumerate(group.completions):
        own = {reward: results[index] for reward, results in outcomes.items()}
        values = {r: each.value for r, each in own.items() if isinstance(each, Score) and each.value is not None}
        penalties = {}
        if overlong_buffer:
            length = completion.episode.num_tokens if completion.episode else lengths[index]
            penalties["overlong_penalty"] = overlong_penalty(length, max_new_tokens, overlong_buffer)
        if missing_eos_penalty:
            penalties["missing_eos_penalty"] = -missing_eos_penalty if truncated[index] else 0.0
        logged = {reward.name: value for reward, value in values.items()} | penalties
        for reward, each in own.items():
            if isinstance(each, Score):
                logged |= {f"{reward.name}/{key}": value for key, value in each.metrics.items()}
                notes[index] |= {f"{reward.name}/{key}": text for key, text in each.notes.items()}
            else:
                notes[index][f"{reward.name}/failure"] = each.kind
        for name, value in logged.items():
            details.setdefault(name, [None] * len(lengths))[index] = value

        if lost := [each.kind for each in own.values() if isinstance(each, Failure)]:
            failures[lost[0]] += 1
        elif scoring := [reward for reward in values if not reward.shaping]:
            scores[index] = score = sum(reward.weight * values[reward] for reward in scoring)
            shaping = sum(each.shaping for each in own.values() if isinstance(each, Score)) + sum(penalties.values())
            rewards[index] = sum(reward.weight * value for reward, value in values.items()) + shaping
            judged.append(score + penalties.get("missing_eos_penalty", 0.0))
            full_marks.append(sum(max(reward.weight, 0.0) for reward in scoring))

    verdict: Verdict
    if len(judged) < min(2, len(lengths)):
        verdict = "failed"
    elif not is_flat(judged):
        verdict = "mixed"
    else:
        verdict = "all_right" if sum(filter(None, scores)) >= sum(full_marks) / 2 else "all_wrong"

    known = {name: [value for value in row if value is not None] for name, row in details.items()}
    summary = GroupSummary(
        verdict=verdict,
        scores=tuple(scores),
        rewards=tuple(rewards),
        lengths=lengths,
        num_truncated=sum(truncated),
        oldest_version=min(completion.first_version for completion in group.completions),
        details={name: fmean(row) for name, row in known.items() if row},
        failures=dict(failures),
        episodes=episode_metrics(group.completions),
    )
    by_name = {name: tuple(row) for name, row in details.items()}
    scored = ScoredGroup(group.prompt, group.completions, summary.scores, summary.rewards, by_name, tuple(notes))
    return summary, scored


def without_need_of_scores(summary: GroupSummary, group: ScoredGroup) -> tuple[GroupSummary, ScoredGroup]:
    """For distillation: every completion is trained on, but for an episode that failed."""
    pairs = zip(group.completions, group.rewards, strict=True)
    rewards = tuple(None if each.episode and each.episode.failed else reward or 0.0 for each, reward in pairs)
    if summary.verdict == "failed" and any(reward is not None for reward in rewards):
        summary = replace(summary, verdict="unscored")
    return summary, replace(group, rewards=rewards)
