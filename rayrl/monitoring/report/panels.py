"""Decides what the report says: its figures, charts and tables."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rayrl.algorithms import ALGORITHMS
from rayrl.runs.jsonl import Row

from .charts import Chart, Series, ValueFormat, format_value, make_chart
from .reading import LoggedRun

_NUM_COLORS = 8
_MAX_TURNS = 24  # messages of an episode on the page

# Title, unit and metric. One that a run lacks is left out.
_LEARNING: list[tuple[str, ValueFormat, str]] = [
    ("Evaluation accuracy", "share", "eval/accuracy"),
    ("Reward", "number", "reward/mean"),
    ("Evaluation loss", "number", "eval/loss"),
    ("Preference accuracy", "share", "train/preference_accuracy"),
    ("KL to the teacher", "number", "policy/teacher_kl"),
]
# Metrics with a user's name between a prefix and a suffix.
_BY_NAME: list[tuple[str, ValueFormat, str, str]] = [
    ("Accuracy by evaluation set", "share", "eval/", "/accuracy"),
    ("Evaluation by function", "number", "eval/by_function/", ""),
    ("Reward by data source", "number", "reward/by_source/", ""),
    ("Reward by function", "number", "reward/by_function/", ""),
]
_AS_SCORE = {"Evaluation accuracy": "Evaluation score", "Accuracy by evaluation set": "Score by evaluation set"}
_HEALTH: list[tuple[str, ValueFormat, dict[str, str]]] = [
    ("Loss", "number", {"train/loss": ""}),
    ("Entropy", "number", {"policy/entropy": ""}),
    ("Completion length, tokens", "number", {"sampling/mean_length": "training", "eval/mean_length": "evaluation"}),
    ("Completions cut off", "share", {"sampling/truncated_share": ""}),
    (
        "Per episode",
        "number",
        {"agent/turns": "model calls", "agent/tool_calls": "tool calls", "agent/tool_errors": "tool errors"},
    ),
    (
        "Episodes ended early",
        "share",
        {
            "agent/failed_share": "failed",
            "agent/max_turns_share": "out of turns",
            "agent/max_tokens_share": "out of tokens",
        },
    ),
    ("Tokens clipped", "share", {"policy/clip_high_share": "above", "policy/clip_low_share": "below"}),
    ("Importance weights capped", "share", {"policy/capped_share": ""}),
    ("Log-prob gap to the sampler", "number", {"policy/logprob_gap": "fresh", "policy/stale_logprob_gap": "stale"}),
    ("KL to the starting model", "number", {"policy/kl": ""}),
    ("The critic's loss", "number", {"critic/loss": ""}),
    ("Variance that the critic explains", "number", {"critic/explained_variance": ""}),
    ("Values and returns", "number", {"critic/mean_value": "values", "critic/mean_return": "returns"}),
    ("Staleness, steps", "number", {"sampling/staleness": ""}),
    ("Reward margin", "number", {"train/reward_margin": "training", "eval/reward_margin": "evaluation"}),
    ("Gradient norm", "number", {"train/grad_norm": ""}),
    ("Learning rate", "number", {"train/lr": ""}),
    ("Duration, seconds", "number", {"time/step": ""}),
    ("Tokens generated per second", "number", {"sampling/tokens_per_second": ""}),
]
_PHASES = {"wait": "waiting for groups", "train": "training", "sync": "sending weights", "eval": "evaluating"}


@dataclass(frozen=True)
class TimeSplit:
    parts: list[tuple[str, str, float, str]]  # class in page.css, label, share and duration
    idle: dict[str, float]  # share of the steps' time, by who


def color(index: int) -> str:
    return f"c{index % _NUM_COLORS}"


def mark(score: float | None) -> str:
    """Returns the class in page.css for a completion with this score."""
    return "other" if score is None else "right" if score >= 1 else "wrong" if score <= 0 else "mixed"


def question(sample: Row) -> str:
    """Returns what tells a prompt from the others: its last message, without the template."""
    content = sample["content"]
    if not content:  # an environment or agent wrote it
        content = [each for each in sample["completions"][0].get("messages", ()) if each["role"] == "user"][:1] or ""
    return str(content[-1].get("content") if isinstance(content, list) and content else content)


def turns(sample: Row, completion: Row) -> list[tuple[str, str]]:
    """Returns an episode's roles and texts. Of the opening, those that the row's prompt has shown are left out."""
    messages, opening = completion.get("messages", []), completion.get("num_opening", 0)
    messages = [each for i, each in enumerate(messages) if i >= opening or each["content"] not in sample["prompt"]]
    found = [(each["role"], _text_of(each)) for each in messages]
    if len(found) > _MAX_TURNS:
        half = _MAX_TURNS // 2
        found[half:-half] = [("…", f"{len(found) - _MAX_TURNS:,} more messages in samples.jsonl")]
    return found


def _text_of(message: Row) -> str:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
    return "\n".join(filter(None, [message.get("reasoning_content"), message["content"], *calls]))


def figures(run: LoggedRun) -> Iterator[tuple[str, str]]:
    """Yields the headline numbers of a run."""
    for title, unit, metric in _as_scores_unless_accuracies(_LEARNING, [run]):
        if len(values := run.values(metric)):
            span = 1 if metric.startswith("eval/") else max(1, len(values) // 10)  # single steps are noisy
            ends = [values[:span].mean(), values[-span:].mean()][: len(values)]
            yield title, " → ".join(format_value(float(f"{end:.3g}"), unit) for end in ends)
    if len(unscored := run.values("eval/num_unscored")) and unscored.any():
        yield "Unscored in evaluation", " → ".join(f"{count:,.0f}" for count in unscored[[0, -1]][: len(unscored)])
    yield "Steps", format_value(run.values("step").max(initial=0), "step")
    if len(elapsed := run.values("time/elapsed")):
        yield "Wall time", format_value(elapsed[-1], "seconds")
    if generated := run.total("sampling/groups_generated"):
        yield "Groups trained on", f"{run.total('sampling/groups_trained'):,.0f} of {generated:,.0f}"
    if restarts := run.values("cluster/restarts").max(initial=0):
        yield "Restarts", f"{restarts:.0f}"


def learning_charts(runs: Sequence[LoggedRun]) -> Iterator[Chart | None]:
    for title, unit, metric in _as_scores_unless_accuracies(_LEARNING, runs):
        yield make_chart(title, _overlay(runs, {metric: ""}), unit)
        yield make_chart(title, _overlay(runs, {metric: ""}, "time/elapsed"), unit, "seconds")
    for title, unit, prefix, suffix in _as_scores_unless_accuracies(_BY_NAME, runs):
        for run in runs:
            named = [name.removeprefix(prefix) for name in run.columns if name.startswith(prefix)]
            named = [name for name in named if "by_function/" not in name]
            labels = [name.removesuffix(suffix) for name in named if name.endswith(suffix)][: 2 * _NUM_COLORS]
            series = [
                Series(
                    label,
                    color(index),
                    run.column("step"),
                    run.column(prefix + label + suffix),
                    dashed=index >= _NUM_COLORS,
                )
                for index, label in enumerate(labels)
            ]
            if len(series) > 1:
                yield make_chart(_titled(title, run, runs), series, unit)


def fate_charts(runs: Sequence[LoggedRun]) -> Iterator[Chart | None]:
    for run in runs:
        if ALGORITHMS.get(run.options["algo"], ALGORITHMS["dapo"]).scores != "compared":
            continue
        generated = np.where(
            run.column("sampling/groups_generated") > 0, run.column("sampling/groups_generated"), np.nan
        )
        wrong, right, failed = (
            np.nan_to_num(run.column(f"sampling/groups_{verdict}")) / generated
            for verdict in ("all_wrong", "all_right", "failed")
        )
        with_variance = np.maximum(1 - wrong - right - failed, 0)
        layers = [("mixed", "mixed", with_variance), ("all right", "right", right), ("all wrong", "wrong", wrong)]
        layers += [("no score", "other", failed)] if np.nansum(failed) else []
        series = [Series(label, css, run.column("step"), share, area=True) for label, css, share in layers]
        yield make_chart(_titled("Verdicts", run, runs), series, "share")
    counts = {"sampling/groups_generated": "generated", "sampling/groups_trained": "trained on"}
    yield make_chart("Groups", _overlay(runs, counts))


def health_charts(runs: Sequence[LoggedRun]) -> Iterator[Chart | None]:
    for title, unit, metrics in _HEALTH:
        yield make_chart(title, _overlay(runs, metrics), unit)


def time_split(run: LoggedRun) -> TimeSplit | None:
    """Returns where the wall time went, as the learners saw it."""
    seconds = {phase: run.total(f"time/{phase}") for phase in _PHASES}
    steps = run.total("time/step")
    whole = max(run.values("time/elapsed").max(initial=0), steps, sum(seconds.values()))
    if not steps:
        return None
    seconds["other"] = whole - sum(seconds.values())
    parts = [
        (phase, _PHASES.get(phase, "start-up, saving and the rest"), part / whole, format_value(part, "seconds"))
        for phase, part in seconds.items()
        if part > 0
    ]
    idle = {"learners": "time/wait", "engines": "time/engines_idle"}
    return TimeSplit(parts, {who: run.total(name) / steps for who, name in idle.items() if name in run.columns})


def option_rows(runs: Sequence[LoggedRun]) -> dict[str, list[str]]:
    """Returns each option with its value in each run; of several runs, only the options in which they differ."""
    names = dict.fromkeys(name for run in runs for name in run.options)
    rows = {name: [json.dumps(run.options.get(name), ensure_ascii=False) for run in runs] for name in names}
    return {name: values for name, values in rows.items() if len(runs) == 1 or len(set(values)) > 1}


def _as_scores_unless_accuracies(entries: Sequence[Any], runs: Sequence[LoggedRun]) -> Sequence[Any]:
    def is_accuracy(run: LoggedRun) -> bool:
        scores, flags = run.values("eval/accuracy"), (name for name in run.columns if name.endswith("/is_percentage"))
        return bool(((scores >= 0) & (scores <= 1)).all()) and all(run.values(name).all() for name in flags)

    if all(map(is_accuracy, runs)):
        return entries
    return [
        (_AS_SCORE[title], "number", *rest) if title in _AS_SCORE else (title, unit, *rest)
        for title, unit, *rest in entries
    ]


def _overlay(runs: Sequence[LoggedRun], metrics: dict[str, str], x: str = "step") -> list[Series]:
    """Returns the series of one chart.
    Several runs differ in colour and their metrics in dashes; the metrics of one run differ in colour."""
    if len(runs) == 1:
        return [
            Series(label, color(i), runs[0].column(x), runs[0].column(name))
            for i, (name, label) in enumerate(metrics.items())
        ]
    return [
        Series(f"{run.name} {label}".strip(), color(index), run.column(x), run.column(name), dashed=position > 0)
        for index, run in enumerate(runs)
        for position, (name, label) in enumerate(metrics.items())
    ]


def _titled(title: str, run: LoggedRun, runs: Sequence[LoggedRun]) -> str:
    return title if len(runs) == 1 else f"{title}: {run.name}"
