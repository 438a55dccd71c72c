"""Turns a step's timings and outcomes into metrics and log rows."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

from rayrl.records import Metrics
from rayrl.sampling import Outcome


class StepTimer:
    def __init__(self) -> None:
        self._start = time.monotonic()
        self._phases: Metrics = {}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._phases[f"time/{phase}"] = time.monotonic() - start

    def metrics(self) -> Metrics:
        return {"time/step": time.monotonic() - self._start, **self._phases}


def outcome_rows(step: int, outcomes: Sequence[Outcome]) -> Iterator[dict[str, Any]]:
    for outcome in outcomes:
        summary = outcome.summary
        yield {
            "step": step,
            "prompt_id": outcome.prompt.id,
            "epoch": outcome.prompt.epoch,
            "fate": outcome.fate,
            "verdict": summary and summary.verdict,
            "scores": summary.scores if summary else (),
            "lengths": summary.lengths if summary else (),
            "staleness": outcome.staleness,
        }


def outcome_metrics(outcomes: Sequence[Outcome], seconds: float) -> Metrics:
    """Over the groups that met their fate in this step, so rewards are those before the filter."""
    generated = [(outcome, outcome.summary) for outcome in outcomes if outcome.summary]
    means: dict[str, list[float]] = defaultdict(list)
    for outcome, summary in generated:
        if rewards := [reward for reward in summary.rewards if reward is not None]:
            means["reward/mean"].append(fmean(rewards))
            means[f"reward/by_source/{outcome.prompt.source}"].append(fmean(rewards))
        for name, value in summary.details.items():
            means[f"reward/by_function/{name}"].append(value)
        for name, value in summary.episodes.items():
            means[f"agent/{name}"].append(value)
        means["sampling/keep_rate"].append(summary.is_worth_training)
        if outcome.fate == "trained":
            means["sampling/group_size"].append(len(summary.lengths))
            means["sampling/staleness"].append(outcome.staleness or 0)

    fates = Counter(outcome.fate for outcome in outcomes)
    verdicts = Counter(summary.verdict for _, summary in generated)
    lengths = [length for _, summary in generated for length in summary.lengths]
    return {
        **{name: fmean(values) for name, values in means.items()},
        "reward/failures": sum(sum(summary.failures.values()) for _, summary in generated),
        "sampling/groups_generated": len(generated),
        **{f"sampling/groups_{fate}": fates[fate] for fate in ("trained", "expired", "skipped")},
        **{f"sampling/groups_{verdict}": verdicts[verdict] for verdict in ("all_wrong", "all_right", "failed")},
        "sampling/tokens_generated": sum(lengths),
        "sampling/tokens_trained": sum(sum(summary.lengths) for one, summary in generated if one.fate == "trained"),
        "sampling/tokens_per_second": sum(lengths) / seconds,
        "sampling/mean_length": fmean(lengths),
        "sampling/truncated_share": sum(summary.num_truncated for _, summary in generated) / len(lengths),
    }
