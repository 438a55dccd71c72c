"""From an evaluation's scored groups to its figures."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean

from rayrl.records import Completion, Metrics, ScoredGroup, episode_metrics

PASS = 0.5  # the least value of a right answer
LIMITS = ("max_new_tokens", "max_turns", "max_tokens")


def answer_metrics(groups: Sequence[ScoredGroup], num_samples: int, functions: Mapping[str, bool]) -> Metrics:
    """Returns an evaluation's metrics; `accuracy` is the mean score. `functions` says which rewards are part of it."""
    scores = [_own_scores(group, functions) for group in groups]
    given = [score for row in scores for score in row if score is not None]
    worst = min([0.0, *given])
    per_row = {"accuracy": [fmean(_filled(row, worst)) for row in scores]}
    parts = [[row for name, row in group.details.items() if functions.get(name)] for group in groups]
    is_sum = any(sum(value is not None for value in values) > 1 for rows in parts for values in zip(*rows, strict=True))
    unweighted = list(map(_unweighted, scores, parts))
    if not is_sum:  # in a sum, the other functions' values could make up for a wrong answer
        per_row |= _pass_rates(unweighted, num_samples)

    prompts = [g.prompt.id if g.completions[0].episode else (g.prompt.token_ids, g.prompt.images) for g in groups]
    completions = [completion for group in groups for completion in group.completions]
    metrics = {
        "mean_length": fmean(completion.length for completion in completions),
        "truncated_share": fmean(limit_reached(completion) is not None for completion in completions),
        "unscored_share": 1 - len(given) / len(completions),
        "num_unscored": len(completions) - len(given),
        "num_prompts": len(set(prompts)),
        "is_percentage": float(not is_sum and unweighted == scores and all(0 <= score <= 1 for score in given)),
        **episode_metrics(completions),
    }
    for name, values in per_row.items():
        metrics[name] = fmean(values)
        if metrics["num_prompts"] > 1:
            metrics[f"{name}_stderr"] = _standard_error(values, prompts)
    for name, is_part in functions.items():
        if rows := [row for group in groups if (row := _values_of(name, group))]:
            found = [value for row in rows for value in row]
            metrics[f"by_function/{name}"] = fmean(_filled(found, min(0.0, *filter(None, [1.0, *found]))))
            if is_part and sum(functions.values()) > 1:
                rates = _pass_rates(rows, num_samples)
                metrics |= {f"by_function/{name}/{key}": fmean(values) for key, values in rates.items()}
    return metrics


def limit_reached(completion: Completion) -> str | None:
    """Returns which of LIMITS cut it off. An episode that failed reached none."""
    if completion.episode:
        return completion.episode.ending if completion.episode.ending in LIMITS else None
    return "max_new_tokens" if completion.finish_reason == "length" else None


def failures_in(notes: Mapping[str, str], functions: Mapping[str, bool]) -> dict[str, str]:
    """Returns the kind of each failure in a completion's notes, for the functions that are part of the score."""
    kinds = {key.removesuffix("/failure"): kind for key, kind in notes.items() if key.endswith("/failure")}
    return {name: kind for name, kind in kinds.items() if functions.get(name, True)}


def without_scores(metrics: Metrics) -> Metrics:
    """Returns the metrics that do not depend on scores, for an evaluation whose scores would mislead."""
    scored = ("accuracy", "pass@", "by_function/", "is_percentage")
    return {name: value for name, value in metrics.items() if not name.startswith(scored)}


def pass_at_k(num_samples: int, num_right: int, k: int) -> float:
    """Returns the chance that k of the samples, drawn without replacement, hold a right one."""
    return 1 - math.comb(num_samples - num_right, k) / math.comb(num_samples, k)


def _filled(scores: Sequence[float | None], worst: float) -> list[float]:
    """Gives an answer with no score 0, or the lowest score if that is lower: failing must never pay."""
    return [worst if score is None else score for score in scores]


def _own_scores(group: ScoredGroup, functions: Mapping[str, bool]) -> list[float | None]:
    """Returns the scores, with None where a completion failed, even if it got its group's lowest for that."""
    scores = list(group.scores)
    for index, notes in enumerate(group.notes):
        names = failures_in(notes, functions)
        # A function that gave a value may have a note of its own by that name.
        if any(name not in group.details or group.details[name][index] is None for name in names):
            scores[index] = None
    return scores


def _unweighted(scores: Sequence[float | None], by_function: Sequence[Sequence[float | None]]) -> list[float | None]:
    """Returns each score as the one function that gave it returned it, before `reward.weights`."""
    return [
        score and next((row[index] for row in by_function if row[index] is not None), score)
        for index, score in enumerate(scores)
    ]


def _pass_rates(rows: Sequence[Sequence[float | None]], num_samples: int) -> dict[str, list[float]]:
    """Returns each prompt's pass@k, for k of `num_samples` and the powers of 2 below it."""
    sizes = sorted({num_samples, *(2**i for i in range(num_samples.bit_length()))}) if num_samples > 1 else []
    counts = [sum(value is not None and value >= PASS for value in row) for row in rows]
    return {f"pass@{k}": [pass_at_k(num_samples, count, k) for count in counts] for k in sizes}


def _values_of(name: str, group: ScoredGroup) -> list[float | None]:
    """Returns a function's values where it applies, with None where it failed or had no answer to score."""
    values: list[float | None] = []
    for index, completion in enumerate(group.completions):
        value = group.details[name][index] if name in group.details else None
        failed = group.notes and f"{name}/failure" in group.notes[index]
        values += [value] if value is not None or failed or not completion.length else []
    return values


def _standard_error(values: Sequence[float], prompts: Sequence[Hashable]) -> float:
    """Returns the standard error of the mean, with the rows of one prompt as one cluster."""
    mean, deviations = fmean(values), defaultdict[Hashable, float](float)
    for value, prompt in zip(values, prompts, strict=True):
        deviations[prompt] += value - mean
    count = len(deviations)
    return math.sqrt(count / (count - 1) * sum(total**2 for total in deviations.values())) / len(values)
