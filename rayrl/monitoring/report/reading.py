"""Reads what the report shows from a run's folder. The run may still be writing."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rayrl.errors import UserError
from rayrl.redaction import without_secrets
from rayrl.runs.jsonl import Row, read_rows, spread_rows
from rayrl.runs.options import by_dotted_name
from rayrl.runs.resuming import read_status


@dataclass(frozen=True)
class LoggedRun:
    name: str
    finished: bool
    options: dict[str, Any]  # by dotted name
    num_rows: int
    columns: dict[str, NDArray[np.float64]]  # each [num_rows], NaN where a step lacks the metric
    advice: list[Row]
    samples: list[Row]

    def column(self, metric: str) -> NDArray[np.float64]:
        return self.columns.get(metric, np.full(self.num_rows, np.nan))

    def values(self, metric: str) -> NDArray[np.float64]:
        column = self.column(metric)
        return column[np.isfinite(column)]

    def total(self, metric: str) -> float:
        return float(self.values(metric).sum())


def read_run(path: Path, name: str, max_samples: int) -> LoggedRun:
    status = read_status(path)
    if status is None:
        raise UserError(f"{path} is not a run's folder: it has no run.json. Give the output_dir of a run.")
    options = by_dotted_name(without_secrets(status["options"]))  # an earlier version may have saved one

    cells: dict[str, dict[int, float | None]] = defaultdict(dict)
    for index, row in enumerate(read_rows(path / "metrics.jsonl")):
        for metric, value in row.items():
            cells[metric][index] = value
    num_rows = len(cells["step"])
    columns = {metric: np.full(num_rows, np.nan) for metric in cells}
    for metric, values in cells.items():
        columns[metric][list(values)] = np.array(list(values.values()), dtype=float)

    advice = list(read_rows(path / "advice.jsonl"))
    samples = spread_rows(path / "samples.jsonl", max_samples)
    return LoggedRun(name, status["finished"], options, num_rows, columns, advice, samples)
