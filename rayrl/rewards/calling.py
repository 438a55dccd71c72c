"""Calls a reward function in the style that its parameters show."""

import asyncio
import copy
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal

from rayrl.errors import UserError

from .results import Failure, Result, failed, pairs_to_judge, read_score, read_scores, read_winners

Style = Literal["simple", "trl", "openrlhf", "verl", "base_rl", "judge"]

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
ON_REQUEST = {"step", "trainer_state", "messages"}  # for a function of any style that names them
ONE_AT_A_TIME = ("simple", "verl")  # the styles that are called for each completion


@dataclass(frozen=True)
class Group:
    """What reward functions may know of a group, in plain types, so that a worker need not import numpy."""

    prompt: str | list[dict[str, Any]]
    prompt_text: str
    answer: Any
    source: str
    columns: Mapping[str, Any]
    completions: list[str]
    token_ids: list[Sequence[int]]
    truncated: list[bool]
    max_new_tokens: int
    raw_completions: Sequence[str] = ()  # with their special tokens
    step: int = 0  # those taken before its newest token was written
    epoch: int = 0
    max_steps: int | None = None
    episodes: Sequence["Exchange"] = ()  # if the completions are episodes; their text is then the last reply


@dataclass(frozen=True)
class Exchange:
    """What reward functions may know of an episode."""

    messages: list[dict[str, Any]]
    num_opening: int  # of those, the prompt's
    token_ids: Sequence[int]  # from the first sampled one on, with the observations unless the history was rewritten
    extra_info: Mapping[str, Any]
    environment: Any = None  # only within the episode's own process

    @property
    def replies(self) -> str:
        """All that the policy wrote, with its calls in Hermes' form, and nothing that a tool did."""
        parts = []
        for message in (each for each in self.messages[self.num_opening :] if each["role"] == "assistant"):
            calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
            parts += [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
        return "\n".join(filter(None, parts))


class Configured(partial):
    """A function with its `reward.kwargs`, which no column or other argument of the same name overrides."""


def find_style(function: Callable[..., Any], name: str, takes_environments: bool = False) -> Style:
    parameters = _parameters(function)
    styles = [style for style, telling in TELLING_PARAMETERS.items() if telling & parameters.keys()]
    if takes_environments:
        styles.insert(0, "trl")
    if "messages" in parameters:
        styles.append("simple")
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
        if key not in FIXED_PARAMETERS.get(style, {key}) | ON_REQUEST:
            raise UserError(f"The reward {name} needs `{key}`, which rayrl does not pass. Give it a default.")
    return style


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters
    return {key: each for key, each in parameters.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}


def is_async(function: Callable[..., Any]) -> bool:
    function = function.func if isinstance(function, partial) else function
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _mentions(function: Callable[..., Any], text: str) -> bool:
    function = inspect.unwrap(function.func if isinstance(function, partial) else function)
    found = [getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)]
    for each in found:
        found += getattr(each, "co_consts", ())
    return text in found


def wants_environments(function: Callable[..., Any]) -> bool:
    return "environments" in _parameters(function) or _mentions(function, "environments")


class Caller:
    """One function, ready to score some completions of a group."""

    def __init__(self, function: Callable[..., Any], style: Style, timeout: float, runner: asyncio.Runner) -> None:
        self._function, self._style, self._timeout, self._runner = function, style, timeout, runner
        self._parameters = _parameters(function)
        self._configured = function.keywords if isinstance(function, Configured) else {}
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(function).parameters.values())
        # A parameter with a default of its own, as in `step=0.1`, does not ask for anything.
        self._asked = {key for key, p in self._parameters.items() if p.default is p.empty or _is_placeholder(p.default)}
        if self._takes_all and _mentions(function, "trainer_state"):  # TRL's functions read it from **kwargs
            self._asked.add("trainer_state")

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
            return [self._call(group, **self._arguments_for_one(_own_copy(group), index)) for index in indices]
        if self._style == "judge":
            pairs = pairs_to_judge(group.completions)
            texts = [(group.completions[first], group.completions[second]) for first, second in pairs]
            return [_attempt(self._function, [_copied(group.prompt) for _ in texts], texts) if texts else []]
        return [self._call(group, **self._arguments_for_many(group, indices))]

    def _read(self, results: list[Any], group: Group, count: int) -> list[Result]:
        if self._style in ONE_AT_A_TIME:
            return list(map(read_score, results))
        if isinstance(results[0], Failure):
            return results * count
        if self._style == "judge":
            return read_winners(results[0], group.completions)
        return read_scores(results[0], count)

    def _arguments_for_one(self, group: Group, index: int) -> dict[str, Any]:
        episode = group.episodes[index] if group.episodes else None
        messages = self._if_asked(messages=messages_of(group, index)) if self._takes_messages(group) else {}
        if self._style == "verl":
            extra_info = group.columns.get("extra_info") or {}
            return messages | {
                "data_source": group.columns.get("data_source", group.source),
                "solution_str": episode.replies if episode else group.completions[index],
                "ground_truth": group.answer,
                "extra_info": {**extra_info, **episode.extra_info} if episode else extra_info,
            }
        return {
            "source": group.source,
            **messages,
            **self._if_named(raw_completion=_raw(group, [index])[0]),
            **self._if_asked(finish_reason=_finish_reason(group, index)),
            **group.columns,
            "completion": group.completions[index],
            "answer": group.answer,
            "prompt": group.prompt,
            "prompt_text": group.prompt_text,
            "token_ids": list(group.token_ids[index]),
            "truncated": group.truncated[index],
            "max_new_tokens": group.max_new_tokens,
            "columns": group.columns,
        }

    def _arguments_for_many(self, group: Group, indices: Sequence[int]) -> dict[str, Any]:
        texts, count = [group.completions[index] for index in indices], len(indices)
        episodes = [group.episodes[index] for index in indices] if group.episodes else []
        asks = self._takes_messages(group)
        messages = self._if_asked(messages=[messages_of(group, index) for index in indices]) if asks else {}
        if self._style == "openrlhf":
            return messages | {
                "queries": [group.prompt_text + text for text in [each.replies for each in episodes] or texts],
                "prompts": [group.prompt_text] * count,
                "labels": [_copied(group.answer) for _ in texts],
                **self._if_named(raw_queries=[group.prompt_text + text for text in _raw(group, indices)]),
            }
        if self._style == "base_rl":
            rows = [_own_copy(group) for _ in texts]
            samples = [
                SimpleNamespace(prompt=row.prompt, output=text, meta={"ref_answer": row.answer, **row.columns})
                for row, text in zip(rows, texts, strict=True)
            ]
            return messages | {"samples": samples}
        is_chat = not isinstance(group.prompt, str) or (episodes and not group.prompt)
        turns = [_copied(each.messages[each.num_opening :]) for each in episodes]
        token_ids = [each.token_ids for each in episodes] or [group.token_ids[index] for index in indices]
        return {
            **messages,
            **self._if_named(raw_completions=_raw(group, indices)),
            **self._if_asked(finish_reasons=[_finish_reason(group, index) for index in indices]),
            **{
                key: [_copied(value) for _ in texts] for key, value in {"answer": group.answer, **group.columns}.items()
            },
            "prompts": [_copied(group.prompt) for _ in texts],
            "completions": (turns or [[{"role": "assistant", "content": text}] for text in texts])
            if is_chat
            else texts,
            "completion_ids": list(map(list, token_ids)),
            **(
                {"environments": [each.environment for each in episodes]}
                if episodes and episodes[0].environment is not None
                else {}
            ),
        }

    def _takes_messages(self, group: Group) -> bool:
        """Outside episodes, `messages=None` stands for a column that some rows lack."""
        parameter = self._parameters.get("messages")
        return parameter is not None and (bool(group.episodes) or parameter.default is parameter.empty)

    def _if_named(self, **offered: Any) -> dict[str, Any]:
        """Arguments that `**kwargs` does not get."""
        return {key: value for key, value in offered.items() if key in self._parameters}

    def _if_asked(self, **offered: Any) -> dict[str, Any]:
        return {key: value for key, value in offered.items() if key in self._asked}

    def _call(self, group: Group, /, **offered: Any) -> Any:
        state = SimpleNamespace(global_step=group.step, max_steps=group.max_steps, epoch=group.epoch)
        offered = self._if_asked(step=group.step, trainer_state=state) | offered  # a column of that name wins
        for key, parameter in self._parameters.items():
            if key not in offered and parameter.default is parameter.empty:
                return Failure("error", f"It takes `{key}`, and the row has no such column: {', '.join(offered)}.")
        wanted = (
            key for key in offered if (self._takes_all or key in self._parameters) and key not in self._configured
        )
        taken = {key: offered[key] for key in wanted}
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


def _is_placeholder(default: Any) -> bool:
    return default is None or (type(default) in (int, str) and not default)


def _own_copy(group: Group) -> Group:
    return replace(group, prompt=_copied(group.prompt), answer=_copied(group.answer), columns=_copied(group.columns))


def _copied(value: Any) -> Any:
    """So that what one call does to its lists and dicts reaches no other. Other objects are shared."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return copy.copy(value) if isinstance(value, set) else value


def messages_of(group: Group, index: int) -> list[dict[str, Any]]:
    if group.episodes:
        return _copied(group.episodes[index].messages)
    prompt = [{"role": "user", "content": group.prompt}] if isinstance(group.prompt, str) else _copied(group.prompt)
    return [*prompt, {"role": "assistant", "content": group.completions[index]}]


def _finish_reason(group: Group, index: int) -> str:
    return "length" if group.truncated[index] else "stop"


def _raw(group: Group, indices: Sequence[int]) -> list[str]:
    return [(group.raw_completions or group.completions)[index] for index in indices]


def _attempt(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except (Exception, SystemExit) as error:
        return failed(error)
