"""Calls a reward function in the style that its parameters show."""

import asyncio
import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from rayrl.models.reasoning import without_reasoning

from .judge_inputs import for_judge, query_of, rendered_prompt
from .results import Failure, Logged, Result, failed, read_score, read_scores
from .signatures import ONE_AT_A_TIME, PASSED, TAKES_COLUMNS, Style, named_parameters, takes_kwargs
from .tournament import pairs_to_judge, read_winners
from .view import GroupView


class Configured(partial):
    """A function with its `reward.kwargs`, which no column or other argument of the same name overrides."""


def is_reward_class(given: Any) -> bool:
    """Whether it is a class whose instances can be called."""
    return isinstance(given, type) and any("__call__" in vars(cls) for cls in given.__mro__)


def configured(given: Callable[..., Any], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """Binds `kwargs` to a function, or makes an instance of a class with them."""
    if is_reward_class(given):
        return given(**kwargs)
    return Configured(given, **kwargs) if kwargs else given


class Call(NamedTuple):
    """A call that has been made."""

    value: Any  # what it returned, which for an async function is still to be awaited
    texts: list[str]  # of its completions
    logged: Logged


class Caller:
    """One function, ready to score some completions of a group."""

    def __init__(self, function: Callable[..., Any], style: Style, timeout: float, runner: asyncio.Runner) -> None:
        self._function, self._style, self._timeout, self._runner = function, style, timeout, runner
        self._parameters, self._takes_kwargs = named_parameters(function), takes_kwargs(function)
        self._configured = function.keywords if isinstance(function, Configured) else {}

    def __call__(
        self, group: GroupView, indices: Sequence[int], singly: bool = False, timeout: float | None = None
    ) -> list[Result]:
        """Scores the completions at `indices`; with `singly`, each in its own call. Async calls run side by side."""
        calls = self._begin(group, indices, singly)
        values = [call.value for call in calls]
        if any(map(inspect.isawaitable, values)):
            values = self._runner.run(_settle(values, timeout or self._timeout))
        return self._read(calls, values)

    async def beside_others(self, group: GroupView, indices: Sequence[int]) -> list[Result]:
        """Scores them in the running event loop, which may be awaiting other groups too."""
        calls = self._begin(group, indices, singly=False)
        return self._read(calls, await _settle([call.value for call in calls], self._timeout))

    def _begin(self, group: GroupView, indices: Sequence[int], singly: bool) -> list[Call]:
        if self._style == "judge":
            return [self._judge(for_judge(group.only(indices), self._function))]
        calls = []
        for part in [[index] for index in indices] if singly or self._style in ONE_AT_A_TIME else [indices]:
            value = self._call(group, part, logged := Logged())
            calls.append(Call(value, [group.completions[index] for index in part], logged))
        return calls

    def _read(self, calls: list[Call], values: list[Any]) -> list[Result]:
        results: list[Result] = []
        for (_, texts, logged), value in zip(calls, values, strict=True):
            if isinstance(value, Failure):
                results += [value] * len(texts)
            elif self._style == "judge":
                results += read_winners(value, texts)
            else:
                is_one = self._style in ONE_AT_A_TIME
                results += logged.added_to([read_score(value)] if is_one else read_scores(value, len(texts)))
        return results

    def _judge(self, group: GroupView) -> Call:
        pairs = pairs_to_judge(group.completions)
        texts = [(group.completions[first], group.completions[second]) for first, second in pairs]
        value = _attempt(self._function, [_copied(group.prompt) for _ in texts], texts) if texts else []
        return Call(value, group.completions, Logged())

    def _call(self, group: GroupView, indices: Sequence[int], logged: Logged) -> Any:
        """Calls the function. A parameter gets what it names, and `**kwargs` what the style's framework passes."""
        if self._style in ONE_AT_A_TIME:
            group = _own_copy(group)
            columns, own = dict(group.columns), self._arguments_for_one(group, indices[0])
        else:
            columns = {key: [_copied(value) for _ in indices] for key, value in group.columns.items()}
            own = self._arguments_for_many(group, indices)
        columns = columns if self._style in TAKES_COLUMNS else {}
        offered = self._on_request(group, indices, logged) | columns | own
        for key, parameter in self._parameters.items():
            if key not in offered and parameter.default is parameter.empty:
                return Failure("error", f"It takes `{key}`, and the row has no such column: {', '.join(columns)}.")
        wanted = self._parameters.keys() | (PASSED[self._style] | columns.keys() if self._takes_kwargs else set())
        taken = {key: value for key, value in offered.items() if key in wanted and key not in self._configured}
        return _attempt(self._function, **taken)

    def _on_request(self, group: GroupView, indices: Sequence[int], logged: Logged) -> dict[str, Any]:
        """The optional arguments. A column of the same name takes their place."""
        raw = [(group.raw_completions or group.completions)[index] for index in indices]
        truncated = [group.truncated[index] for index in indices]
        reasons = ["length" if is_cut_off else "stop" for is_cut_off in truncated]
        lists: dict[str, list[Any]] = {"truncated": truncated}
        if self._takes_messages(group):
            lists["messages"] = [messages_of(group, index) for index in indices]
        if self._style == "simple":
            lists |= {"source": [group.source], "raw_completion": raw, "finish_reason": reasons}
        elif self._style == "trl":
            answers = [_copied(group.answer) for _ in indices]
            lists |= {"answer": answers, "raw_completions": raw, "finish_reasons": reasons}
        state = SimpleNamespace(global_step=group.step, max_steps=group.max_steps, epoch=group.epoch)
        offered = {"trainer_state": state, "log_metric": logged.log_metric, "log_extra": logged.log_extra}
        offered |= {key: values[0] if self._style in ONE_AT_A_TIME else values for key, values in lists.items()}
        return offered | ({"step": group.step} if self._takes_step() else {})

    def _arguments_for_one(self, group: GroupView, index: int) -> dict[str, Any]:
        if self._style == "verl":
            episode = group.episodes[index] if group.episodes else None
            extra_info = group.columns.get("extra_info") or {}
            return {
                "data_source": group.columns.get("data_source", group.source),
                "solution_str": episode.replies if episode else group.completions[index],
                "ground_truth": group.answer,
                "extra_info": {**extra_info, **episode.extra_info} if episode else extra_info,
            }
        return {
            "completion": group.completions[index],
            "completion_content": (
                group.contents[index] if group.contents else without_reasoning(group.completions[index])
            ),
            "answer": group.answer,
            "prompt": group.prompt,
            "prompt_text": group.prompt_text,
            "token_ids": list(group.token_ids[index]),
            "truncated": group.truncated[index],
            "max_new_tokens": group.max_new_tokens,
            "columns": group.columns,
        }

    def _arguments_for_many(self, group: GroupView, indices: Sequence[int]) -> dict[str, Any]:
        texts = [group.completions[index] for index in indices]
        episodes = [group.episodes[index] for index in indices] if group.episodes else []
        if self._style == "openrlhf":
            openings = [group.openings[index] if group.openings else "" for index in indices]
            return {
                "queries": [query_of(group, index) for index in indices],
                "prompts": [rendered_prompt(group, index) for index in indices],
                "labels": [_copied(group.answer) for _ in texts],
                "completions": list(map(str.removeprefix, [each.replies for each in episodes] or texts, openings)),
            }
        if self._style == "base_rl":
            rows = [_own_copy(group) for _ in texts]
            samples = [
                SimpleNamespace(prompt=row.prompt, output=text, meta={"ref_answer": row.answer, **row.columns})
                for row, text in zip(rows, texts, strict=True)
            ]
            return {"samples": samples}
        is_chat = not isinstance(group.prompt, str) or (episodes and not group.prompt)
        turns = [_copied(each.messages[each.num_opening :]) for each in episodes]
        turns = turns or [[{"role": "assistant", "content": text}] for text in texts]
        token_ids = [each.token_ids for each in episodes] or [group.token_ids[index] for index in indices]
        environments = [each.environment for each in episodes if each.environment is not None]
        return {
            "prompts": [_copied(group.prompt) for _ in texts],
            "completions": turns if is_chat else texts,
            "completion_ids": list(map(list, token_ids)),
            **({"environments": environments} if environments else {}),
        }

    def _takes_messages(self, group: GroupView) -> bool:
        """Whether to pass the conversation. Outside episodes, `messages=None` is a column that some rows lack."""
        parameter = self._parameters.get("messages")
        return parameter is not None and (bool(group.episodes) or parameter.default is parameter.empty)

    def _takes_step(self) -> bool:
        """Whether to pass the step's number. A default other than 0 or None, as in `step=0.1`, marks a setting."""
        parameter = self._parameters.get("step")
        return parameter is not None and parameter.default in (parameter.empty, None, 0)


async def _settle(values: list[Any], timeout: float) -> list[Any]:
    """Awaits, all at once, what an async function's calls returned."""

    async def settle(value: Any) -> Any:
        try:
            async with asyncio.timeout(timeout) as limit:
                return await value if inspect.isawaitable(value) else value
        except Exception as error:
            return Failure("timeout", f"It ran for over {timeout:g} s.") if limit.expired() else failed(error)

    return await asyncio.gather(*map(settle, values))


def _own_copy(group: GroupView) -> GroupView:
    return replace(group, prompt=_copied(group.prompt), answer=_copied(group.answer), columns=_copied(group.columns))


def _copied(value: Any) -> Any:
    """Copies lists, dicts and sets, so that what one call does to them reaches no other. Other objects are shared."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return copy.copy(value) if isinstance(value, set) else value


def messages_of(group: GroupView, index: int) -> list[dict[str, Any]]:
    if group.episodes:
        return _copied(group.episodes[index].messages)
    prompt = [{"role": "user", "content": group.prompt}] if isinstance(group.prompt, str) else group.prompt
    return [*_copied(prompt), {"role": "assistant", "content": group.completions[index]}]


def _attempt(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except (Exception, SystemExit) as error:
        return failed(error)
