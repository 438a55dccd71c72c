"""Shows how far a run is: a bar on a terminal, one line per step anywhere else."""

import logging
import sys
from collections import deque
from statistics import fmean

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from rayrl.notices import logger
from rayrl.records import Metrics

_BAR_FIELDS = {
    "reward/mean": "reward {:.3f}",
    "sampling/keep_rate": "kept {:.0%}",
    "train/preference_accuracy": "preferred {:.0%}",
    "policy/teacher_kl": "teacher KL {:.3f}",
    "critic/explained_variance": "explained {:.2f}",
}
_LINE_FIELDS = {
    **_BAR_FIELDS,
    "train/loss": "loss {:.4f}",
    "sampling/mean_length": "length {:.0f}",
    "time/step": "{:.1f} s/step",
}


def describe_score(metrics: Metrics, as_percentage: bool | None = None) -> str:
    """Formats an evaluation's score.
    `eval/accuracy` is a mean score, which is an accuracy only for one reward between 0 and 1."""
    value, unscored = metrics["eval/accuracy"], metrics.get("eval/num_unscored")
    text = f"{value:.1%}" if (is_percentage(metrics) if as_percentage is None else as_percentage) else f"{value:.3f}"
    return text + (f" ({unscored:,.0f} unscored)" if unscored else "")


def is_percentage(metrics: Metrics) -> bool:
    return bool(metrics.get("eval/is_percentage", 0 <= metrics.get("eval/accuracy", 0) <= 1))


def format_duration(seconds: float) -> str:
    for unit, size, part, part_size in (("d", 86400, "h", 3600), ("h", 3600, "m", 60), ("m", 60, "s", 1)):
        whole, rest = divmod(round(seconds), size)
        if whole:
            return f"{whole}{unit}" + (f"{rest // part_size:02}{part}" if rest >= part_size else "")
    return f"{round(seconds)}s"


class ProgressDisplay:
    """Shows each step as a bar or a line. Use it within `with display.bar`."""

    def __init__(self, max_steps: int | None, every: int) -> None:
        self._max_steps = max_steps
        self._every = every
        self._step_seconds: deque[float] = deque(maxlen=20)
        console = Console(stderr=True, force_terminal=sys.stderr.isatty(), force_jupyter=False, soft_wrap=True)
        self._has_bar = console.is_interactive and logger.isEnabledFor(logging.INFO)
        self.bar = Progress(
            TextColumn("{task.description}", style="bold", markup=False),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[status]}", markup=False, table_column=Column(no_wrap=True)),
            console=console,
            disable=not self._has_bar,
            refresh_per_second=2,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._task = self.bar.add_task("starting", total=None, status="")

    def show(self, step: int, metrics: Metrics) -> None:
        if "time/step" in metrics:
            self._step_seconds.append(metrics["time/step"])
        title = self._title(step)
        done = metrics.get("train/progress")
        left = []
        if done and done < 1 and self._step_seconds:
            left = [f"{format_duration(fmean(self._step_seconds) * step * (1 - done) / done)} left"]

        evaluation = _evaluation(metrics)
        if self._has_bar:
            fields = _format(_BAR_FIELDS if "reward/mean" in metrics else _LINE_FIELDS, metrics)
            status, total = "  ".join(fields + left), None if done is None else 1
            self.bar.update(self._task, description=title, status=status, total=total, completed=done, refresh=True)
        if evaluation or (not self._has_bar and step > 0 and step % self._every == 0):
            logger.info("  ".join([title, *_format(_LINE_FIELDS, metrics), *evaluation, *left]))

    def show_evaluation(self, step: int, metrics: Metrics) -> None:
        logger.info("  ".join([self._title(step), *_evaluation(metrics)]))

    def _title(self, step: int) -> str:
        return f"step {step}/{self._max_steps}" if self._max_steps else f"step {step}"


def _format(fields: dict[str, str], metrics: Metrics) -> list[str]:
    return [template.format(metrics[name]) for name, template in fields.items() if name in metrics]


def _evaluation(metrics: Metrics) -> list[str]:
    if "eval/accuracy" in metrics:
        return [f"eval {'accuracy' if is_percentage(metrics) else 'score'} {describe_score(metrics)}"]
    return _format({"eval/loss": "eval loss {:.4f}"}, metrics)
