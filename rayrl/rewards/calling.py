"""Calls a reward function in the style that its parameters show, and checks what it returns."""

import asyncio
import inspect
import reprlib
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from types import SimpleNamespace
from typing import Any, Literal

from rayrl.errors import UserError

Style = Literal["simple", "trl", "openrlhf", "verl", "base_rl", "judge"]
FailureKind = Literal["timeout", "crash", "memory", "error", "invalid"]

TELLING_PARAMETERS: dict[Style, set[str]] = {  # the first match decides
    "openrlhf": {"queries"},
    "verl": {"solution_str"},
    "simple": {"completion", "token_ids"},
    "trl": {"completions", "completion_ids", "prompts"},
    "base_rl": {"samples"},
}
FIXED_PARAMETERS: dict[Style, set[str]] = {  # the styles that do not take columns by name
    "openrlhf": {"queries", "prompts", "labels", "raw_queries"},
    "verl": {"data_source", "solution_str", "ground_truth", "extra_info"},
    "base_rl": {"samples"},
}
ONE_AT_A_TIME = ("simple", "verl")  # the styles that are called for each completion
SCORE_KEYS = ("reward", "rewards", "score")
NUMBERS = (int, float, Fraction)
FLOAT32_MAX = 3.4e38


@dataclass(frozen=True)
class Group:
    """What reward functions may know of a group, in plain types, so that a worker need not import numpy."""

    prompt: str | list[dict[str, Any]]
    prompt_text: str
    answer: Any
    source: str
    columns: Mapping[str, Any]
    completions: list[str]
    token_ids: list[list[int]]
    truncated: list[bool]
    max_new_tokens: int
    raw_completions: Sequence[str] = ()  # with their special tokens


@dataclass(frozen=True)
class Score:
    value: float | None  # None: the function does not apply
    metrics: dict[str, float] = field(default_factory=dict)
    notice: str = ""  # for the user; only a function's first is shown


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    detail: str


Result = Score | Failure


class Winners(list[Any]):
    """A judge's result, with what it has to report."""

    metrics: Mapping[str, float] = {}
    notice = ""


def find_style(function: Callable[..., Any], name: str) -> Style:
    parameters = _parameters(function)
    styles = [style for style, telling in TELLING_PARAMETERS.items() if telling & parameters.keys()]
    if not styles:
        raise UserError(
            f"The reward {name} takes ({', '.join(parameters)}), which does not say where the completion goes. "
            "Name a parameter `completion`, as in `def reward(completion, answer)`, or use the signature of TRL "
            "(`completions`), OpenRLHF (`queries`), verl (`solution_str`) or Base-RL (`samples`)."
        )
    style = styles[0]
    for key, parameter in parameters.items():
        if parameter.default is not parameter.empty:
            continue
        if parameter.kind is parameter.POSITIONAL_ONLY:
            raise UserError(f"The reward {name} takes `{key}` by position only, and rayrl passes arguments by name.")
        if key == "trainer_state" or key not in FIXED_PARAMETERS.get(style, {key}):
            raise UserError(f"The reward {name} needs `{key}`, which rayrl does not pass. Give it a default.")
    return style


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters
    return {key: each for key, each in parameters.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


class Caller:
    """One function, ready to score some completions of a group."""

    def __init__(self, function: Callable[..., Any], style: Style, timeout: float, runner: asyncio.Runner) -> None:
        self._function, self._style, self._timeout, self._runner = function, style, timeout, runner
        self._parameters = _parameters(function)
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(function).parameters.values())

    def __call__(self, group: Group, indices: Sequence[int]) -> list[Result]:
        results = self._begin(group, indices)
        if any(map(inspect.isawaitable, results)):
            results = self._runner.run(self._settle(results))
        return self._read(results, group, len(indices))

    async def beside_others(self, group: Group, indices: Sequence[int]) -> list[Result]:
        return self._read(await self._settle(self._begin(group, indices)), group, len(indices))

    def _begin(self, group: Group, indices: Sequence[int]) -> list[Any]:
        """What each call returns, which for an async function is still to be awaited."""
        if self._style in ONE_AT_A_TIME:
            return [self._call(**self._arguments_for_one(group, index)) for index in indices]
        if self._style == "judge":
            texts = [(group.completions[first], group.completions[second]) for first, second in pairs_to_judge(group)]
            return [_attempt(self._function, [group.prompt] * len(texts), texts) if texts else []]
        return [self._call(**self._arguments_for_many(group, indices))]

    def _read(self, results: list[Any], group: Group, count: int) -> list[Result]:
        if self._style in ONE_AT_A_TIME:
            return list(map(read_score, results))
        if isinstance(results[0], Failure):
            return results * count
        return read_winners(results[0], group) if self._style == "judge" else read_scores(results[0], count)

    def _arguments_for_one(self, group: Group, index: int) -> dict[str, Any]:
        if self._style == "verl":
            return {
                "data_source": group.columns.get("data_source", group.source),
                "solution_str": group.completions[index],
                "ground_truth": group.answer,
                "extra_info": group.columns.get("extra_info") or {},
            }
        return {
            "source": group.source,
            **self._if_named(raw_completion=_raw(group, [index])[0]),
            **group.columns,
            "completion": group.completions[index],
            "answer": group.answer,
            "prompt": group.prompt,
            "prompt_text": group.prompt_text,
            "token_ids": group.token_ids[index],
            "truncated": group.truncated[index],
            "max_new_tokens": group.max_new_tokens,
            "columns": group.columns,
        }

    def _arguments_for_many(self, group: Group, indices: Sequence[int]) -> dict[str, Any]:
        texts, count = [group.completions[index] for index in indices], len(indices)
        if self._style == "openrlhf":
            return {
                "queries": [group.prompt_text + text for text in texts],
                "prompts": [group.prompt_text] * count,
                "labels": [group.answer] * count,
                **self._if_named(raw_queries=[group.prompt_text + text for text in _raw(group, indices)]),
            }
        if self._style == "base_rl":
            meta = {"ref_answer": group.answer, **group.columns}
            return {"samples": [SimpleNamespace(prompt=group.prompt, output=text, meta=dict(meta)) for text in texts]}
        is_chat = not isinstance(group.prompt, str)
        return {
            **self._if_named(raw_completions=_raw(group, indices)),
            **{key: [value] * count for key, value in {"answer": group.answer, **group.columns}.items()},
            "prompts": [group.prompt] * count,
            "completions": [[{"role": "assistant", "content": text}] for text in texts] if is_chat else texts,
            "completion_ids": [group.token_ids[index] for index in indices],
        }

    def _if_named(self, **offered: Any) -> dict[str, Any]:
        """Arguments that `**kwargs` does not get."""
        return {key: value for key, value in offered.items() if key in self._parameters}

    def _call(self, /, **offered: Any) -> Any:
        for key, parameter in self._parameters.items():
            if key not in offered and parameter.default is parameter.empty:
                return Failure("error", f"It takes `{key}`, and the row has no such column: {', '.join(offered)}.")
        taken = {key: value for key, value in offered.items() if self._takes_all or key in self._parameters}
        return _attempt(self._function, **taken)

    async def _settle(self, results: list[Any]) -> list[Any]:
        """Awaits, all at once, the results that an async function gave."""

        async def settle(result: Any) -> Any:
            try:
                async with asyncio.timeout(self._timeout) as limit:
                    return await result if inspect.isawaitable(result) else result
            except Exception as error:
                return Failure("timeout", f"It ran for over {self._timeout:g} s.") if limit.expired() else failed(error)

        return await asyncio.gather(*map(settle, results))


def _raw(group: Group, indices: Sequence[int]) -> list[str]:
    return [(group.raw_completions or group.completions)[index] for index in indices]


def _attempt(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except (Exception, SystemExit) as error:
        return failed(error)


def failed(error: BaseException) -> Failure:
    """An exception with its traceback, less the frame that caught it."""
    frames = error.__traceback__ and error.__traceback__.tb_next
    detail = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return Failure("memory" if isinstance(error, MemoryError) else "error", detail)


def read_score(result: Any) -> Result:
    """A number, None, or a dict that holds one of those beside metrics."""
    if isinstance(result, Result):
        return result
    value, metrics = result, {}
    if isinstance(result, Mapping):
        key = next((key for key in SCORE_KEYS if key in result), None)
        if key is None:
            return _invalid(result, "a dict with the key `reward` or `score`")
        value = result[key]
        metrics = {str(name): x for name, each in result.items() if name != key and (x := _number(each)) is not None}
    number = _number(value)
    return (
        _invalid(value, "a finite number or None") if number is None and value is not None else Score(number, metrics)
    )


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


def pairs_to_judge(group: Group) -> list[tuple[int, int]]:
    """Equal texts tie unasked, or a judge's liking for one position would pick a winner."""
    texts = group.completions
    return [(first, second) for second in range(len(texts)) for first in range(second) if texts[first] != texts[second]]


def read_winners(result: Any, group: Group) -> list[Result]:
    """Each completion's share of wins against the others; a tie is half a win."""
    pairs, winners, count = pairs_to_judge(group), _plain(result), len(group.completions)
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
