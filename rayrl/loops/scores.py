"""From an evaluation's scored groups to its figures."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean

from rayrl.records import Metrics, ScoredGroup, episode_metrics


def answer_metrics(groups: Sequence[ScoredGroup], num_samples: int, functions: Mapping[str, bool]) -> Metrics:
    """`accuracy` is the mean score (avg@k). `functions` says of each reward whether it is part of the score."""
    given = [score for group in groups for score in group.scores if score is not None]
    worst = min([0.0, *given])
    scores = [_filled(group.scores, worst) for group in groups]
    per_row = {"accuracy": [fmean(row) for row in scores]}
    if num_samples > 1:
        for k in sorted({num_samples, *(2**i for i in range(num_samples.bit_length()))}):
            per_row[f"pass@{k}"] = [pass_at_k(len(row), sum(score >= 0.5 for score in row), k) for row in scores]

    lengths = [completion.length for group in groups for completion in group.completions]
    prompts = [g.prompt.id if g.completions[0].episode else (g.prompt.token_ids, g.prompt.images) for g in groups]
    is_sum = any(
        sum(value is not None for value in values) > 1
        for group in groups
        for values in zip(*(row for name, row in group.details.items() if functions.get(name)), strict=True)
    )
    metrics = {
        "mean_length": fmean(lengths),
        "unscored_share": 1 - len(given) / len(lengths),
        "num_unscored": len(lengths) - len(given),
        "num_prompts": len(set(prompts)),
        "is_percentage": float(not is_sum and all(0 <= score <= 1 for score in given)),
        **episode_metrics(completion for group in groups for completion in group.completions),
    }
    for name, values in per_row.items():
        metrics[name] = fmean(values)
        if metrics["num_prompts"] > 1:
            metrics[f"{name}_stderr"] = _standard_error(values, prompts)
    for name in functions:
        if found := _values_of(name, groups):
            metrics[f"by_function/{name}"] = fmean(_filled(found, min(0.0, *filter(None, [1.0, *found]))))
    return metrics


def pass_at_k(num_samples: int, num_right: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a right one: an unbiased estimate."""
    return 1 - math.comb(num_samples - num_right, k) / math.comb(num_samples, k)


def _filled(scores: Sequence[float | None], worst: float) -> list[float]:
    """An answer with no score counts as 0, or as the lowest score if that is lower: failing must never pay."""
    return [worst if score is None else score for score in scores]


def _values_of(name: str, groups: Sequence[ScoredGroup]) -> list[float | None]:
    """A function's values where it applies, with None where it failed or where there was no answer to score."""
    values: list[float | None] = []
    for group in groups:
        for index, completion in enumerate(group.completions):
            value = group.details[name][index] if name in group.details else None
            failed = group.notes and f"{name}/failure" in group.notes[index]
            values += [value] if value is not None or failed or not len(completion.token_ids) else []
    return values


def _standard_error(values: Sequence[float], prompts: Sequence[Hashable]) -> float:
    """Of the mean, with the rows of one prompt as one cluster."""
    mean, deviations = fmean(values), defaultdict[Hashable, float](float)
    for value, prompt in zip(values, prompts, strict=True):
        deviations[prompt] += value - mean
    count = len(deviations)
    return math.sqrt(count / (count - 1) * sum(total**2 for total in deviations.values())) / len(values)
