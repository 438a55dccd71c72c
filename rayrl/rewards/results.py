"""Checks what a reward function or a judge returns."""

import reprlib
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Literal

FailureKind = Literal["timeout", "crash", "memory", "error", "invalid", "episode_timeout", "refused"]

SCORE_KEYS = ("reward", "rewards", "score")
NUMBERS = (int, float, Fraction)
FLOAT32_MAX = 3.4e38
MAX_NOTE_CHARS = 10_000


@dataclass(frozen=True)
class Score:
    value: float | None  # None: the function does not apply
    metrics: dict[str, float] = field(default_factory=dict)
    notice: str = ""  # for the user; only a function's first is shown
    notes: dict[str, str] = field(default_factory=dict)  # for the samples
    shaping: float = 0.0  # added to what is trained on, and not to the score


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    detail: str


Result = Score | Failure


class Winners(list[Any]):
    """A judge's result, with what it has to report."""

    metrics: Mapping[str, float] = {}
    notice = ""


def failed(error: BaseException) -> Failure:
    """An exception with its traceback, less the frame that caught it."""
    frames = error.__traceback__ and error.__traceback__.tb_next
    detail = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return Failure("memory" if isinstance(error, MemoryError) else "error", detail)


def read_score(result: Any) -> Result:
    """A number, None, or a dict that holds one of those beside metrics and text."""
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
    """A list of what `read_score` reads, or a dict of lists. OpenRLHF keeps its metrics under `extra_logs`."""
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
    """A number, bare or in a dict, where a list of them is due."""
    if isinstance(result, Mapping):
        result = next((result[key] for key in SCORE_KEYS if key in result), None)
    return isinstance(result, NUMBERS)


def pairs_to_judge(texts: Sequence[str]) -> list[tuple[int, int]]:
    """Equal texts tie unasked, or a judge's liking for one position would pick a winner."""
    return [(first, second) for second in range(len(texts)) for first in range(second) if texts[first] != texts[second]]


def read_winners(result: Any, texts: Sequence[str]) -> list[Result]:
    """Each completion's share of wins against the others; a tie is half a win."""
    pairs, winners, count = pairs_to_judge(texts), _plain(result), len(texts)
    if (
        not isinstance(winners, list)
        or len(winners) != len(pairs)
        or any(_plain(w) not in (0, 1, None) for w in winners)
    ):
        return [_invalid(result, f"a list of {len(pairs)} winners, each 0, 1 or None")] * count
    lead = [0] * count  # wins less losses
    for pair, winner in zip(pairs, winners, strict=True):
        if winner is not None:
            lead[pair[int(winner)]] += 1
            lead[pair[1 - int(winner)]] -= 1
    report = result if isinstance(result, Winners) else Winners()
    return [Score(0.5 + each / (2 * max(count - 1, 1)), dict(report.metrics), report.notice) for each in lead]


def _plain(value: Any) -> Any:
    """Tensors, arrays and tuples as Python numbers and lists."""
    if isinstance(value, tuple):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _number(value: Any) -> float | None:
    value = _plain(value)
    return float(value) if isinstance(value, NUMBERS) and -FLOAT32_MAX <= value <= FLOAT32_MAX else None


def _invalid(result: Any, expected: str) -> Failure:
    return Failure("invalid", f"It returned {reprlib.repr(result)}, not {expected}.")
