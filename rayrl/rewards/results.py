"""Checks what a reward function or a judge returns."""

import reprlib
import sysconfig
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from statistics import fmean
from typing import Any, Literal

from rayrl.user_code.tracebacks import traceback_text

from .outages import is_outage

# An outage is the only kind that is never the completion's doing. `limit`: an episode ran out before it gave a score.
FailureKind = Literal[
    "timeout", "crash", "memory", "processes", "error", "invalid", "episode_timeout", "refused", "limit", "outage"
]

SCORE_KEYS = ("reward", "rewards", "score")
NUMBERS = (int, float, Fraction)
FLOAT32_MAX = 3.4e38
MAX_NOTE_CHARS = 10_000
_NOT_THE_USERS = ("<", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))  # `<string>` may be the model's


@dataclass(frozen=True)
class Score:
    value: float | None  # None: the function does not apply
    metrics: dict[str, float] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)  # for the samples
    shaping: float = 0.0  # added to what is trained on, and not to the score


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    detail: str
    place: str = ""  # an exception's type, and the line of the user's code that it came from


Result = Score | Failure


class Logged:
    """What one call of a function gives to TRL's `log_metric` and `log_extra`."""

    def __init__(self) -> None:
        self._metrics: dict[str, list[float]] = {}
        self._extras: dict[str, list[Any]] = {}

    def log_metric(self, name: str, value: Any) -> None:
        if (number := _number(value)) is not None:
            self._metrics.setdefault(str(name), []).append(number)

    def log_extra(self, column: str, values: Any) -> None:
        values = _plain(values)
        self._extras.setdefault(str(column), []).extend(values if isinstance(values, list) else [values])

    def added_to(self, results: list[Result]) -> list[Result]:
        """Gives each score the mean of each metric, and its own entry of each extra column as a note."""
        metrics = {name: fmean(values) for name, values in self._metrics.items()}

        def added(index: int, score: Score) -> Score:
            notes = {name: str(row[index])[:MAX_NOTE_CHARS] for name, row in self._extras.items() if index < len(row)}
            return replace(score, metrics=metrics | score.metrics, notes=notes | score.notes)

        if not (metrics or self._extras):
            return results
        return [added(index, each) if isinstance(each, Score) else each for index, each in enumerate(results)]


def failed(error: BaseException) -> Failure:
    """Makes a failure of an exception, with its traceback less the frame that caught it."""
    frames = error.__traceback__ and error.__traceback__.tb_next
    lines = [f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_tb(frames)]
    own = [line for line in lines if not line.startswith(_NOT_THE_USERS)] or lines
    kind: FailureKind = "outage" if is_outage(error) else "memory" if isinstance(error, MemoryError) else "error"
    return Failure(kind, traceback_text(error), " at ".join([type(error).__name__, *own[-1:]]))


def read_score(result: Any) -> Result:
    """Reads one score: a number, None, or a dict that holds one of those beside metrics and text."""
    if isinstance(result, Result):
        return result
    value, metrics, notes = result, {}, {}
    if isinstance(result, Mapping):
        key = next((key for key in SCORE_KEYS if key in result), None)
        if key is None:
            return _invalid(result, "a dict with the key `reward` or `score`")
        value = result[key]
        metrics = {str(name): x for name, each in result.items() if name != key and (x := _number(each)) is not None}
        notes = {str(name): each[:MAX_NOTE_CHARS] for name, each in result.items() if isinstance(each, str)}
    if (number := _number(value)) is None and value is not None:
        return _invalid(value, "a finite number or None")
    return Score(number, metrics, notes=notes)


def read_scores(result: Any, count: int) -> list[Result]:
    """Reads `count` scores: a list of what `read_score` reads, or a dict of lists.
    OpenRLHF keeps its metrics under `extra_logs`."""
    if result is None:
        return [Score(None)] * count
    if isinstance(result, Mapping) and (key := next((key for key in SCORE_KEYS if key in result), None)):
        values, extras = _plain(result[key]), {**(result.get("extra_logs") or {}), **result}
    else:
        values, extras = _plain(result), {}
    if count == 1 and isinstance(values, NUMBERS):
        values = [values]
    if not isinstance(values, list) or len(values) != count:
        return [_invalid(result, f"a list of {count} scores")] * count
    if not extras:
        return [read_score(value) for value in values]
    lists = {name: _plain(each) for name, each in extras.items()}
    lists = {
        name: each if isinstance(each, list) and len(each) == count else [each] * count for name, each in lists.items()
    }
    return [
        read_score({name: each[index] for name, each in lists.items()} | {key: values[index]}) for index in range(count)
    ]


def is_one_score(result: Any) -> bool:
    """Tells whether a result is one number, bare or in a dict, where a list of them is due."""
    if isinstance(result, Mapping):
        result = next((result[key] for key in SCORE_KEYS if key in result), None)
    return isinstance(result, NUMBERS)


def _plain(value: Any) -> Any:
    """Converts tensors, arrays and tuples to Python numbers and lists."""
    if isinstance(value, tuple):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _number(value: Any) -> float | None:
    value = _plain(value)
    return float(value) if isinstance(value, NUMBERS) and -FLOAT32_MAX <= value <= FLOAT32_MAX else None


def _invalid(result: Any, expected: str) -> Failure:
    return Failure("invalid", f"It returned {reprlib.repr(result)}, not {expected}.")
