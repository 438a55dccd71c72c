"""What a reward function's parameters say: which framework's form it has, and what it needs of a row."""

import dis
import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from rayrl.errors import UserError
from rayrl.user_code import Code

Style = Literal["simple", "trl", "openrlhf", "verl", "base_rl", "judge"]

TELLING_PARAMETERS: dict[Style, set[str]] = {  # the first match decides
    "openrlhf": {"queries"},
    "verl": {"solution_str"},
    "simple": {"completion", "completion_content", "token_ids"},
    "trl": {"completions", "completion_ids", "prompts"},
    "base_rl": {"samples"},
}
# What each style's framework passes, and so what `**kwargs` gets.
PASSED: dict[Style, set[str]] = {
    "simple": {"completion", "token_ids", "truncated", "max_new_tokens", "answer", "prompt", "prompt_text", "source"}
    | {"columns", "trainer_state"},
    "trl": {"prompts", "completions", "completion_ids", "answer", "environments"}
    | {"trainer_state", "log_metric", "log_extra"},
    "openrlhf": {"queries", "prompts", "labels"},
    "verl": {"data_source", "solution_str", "ground_truth", "extra_info"},
    "base_rl": {"samples"},
}
# What else a function gets by naming it: in any style, and in its own.
ON_REQUEST = {"step", "trainer_state", "messages", "truncated", "log_metric", "log_extra"}
OWN_ON_REQUEST: dict[Style, set[str]] = {
    "simple": {"completion_content", "raw_completion", "finish_reason"},
    "trl": {"raw_completions", "finish_reasons"},
    "openrlhf": {"completions"},
}
TAKES_COLUMNS = ("simple", "trl")
ONE_AT_A_TIME = ("simple", "verl")  # the styles that are called for each completion
OF_THE_COMPLETION = {
    *("completion", "completion_content", "raw_completion", "token_ids", "truncated", "finish_reason", "solution_str"),
    *("completions", "completion_ids", "raw_completions", "finish_reasons", "max_new_tokens"),
}
GROUND_TRUTH_NAMES = {"simple": "answer", "trl": "answer", "verl": "ground_truth", "openrlhf": "labels"}


def find_style(function: Callable[..., Any], name: str, takes_environments: bool = False) -> Style:
    """The framework whose form the function has. Refuses one that rayrl could not call."""
    parameters = named_parameters(function)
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
    for key in _required(function):
        if parameters[key].kind is inspect.Parameter.POSITIONAL_ONLY:
            raise UserError(f"The reward {name} takes `{key}` by position only, and rayrl passes arguments by name.")
    if style not in TAKES_COLUMNS and (unknown := needed_columns(function, style)):
        raise UserError(f"The reward {name} needs `{unknown[0]}`, which rayrl does not pass. Give it a default.")
    return style


def named_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters
    return {key: each for key, each in parameters.items() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}


def takes_kwargs(function: Callable[..., Any]) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(function).parameters.values())


def is_async(function: Callable[..., Any]) -> bool:
    function = function.func if isinstance(function, partial) else function
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def wants_environments(function: Callable[..., Any], code: Code) -> bool:
    """Whether it names TRL's `environments`, or it or a helper in its `code` takes them from `**kwargs`."""
    reading = re.compile(r"""(["'])environments\1|def \w+\([^)]*\benvironments\b""")
    return "environments" in named_parameters(function) or (
        takes_kwargs(function) and any(map(reading.search, code.values()))
    )


def needed_columns(function: Callable[..., Any], style: Style) -> tuple[str, ...]:
    """The parameters without a default that only a row's column can fill."""
    known = PASSED[style] | ON_REQUEST | OWN_ON_REQUEST.get(style, set())
    return tuple(key for key in _required(function) if key not in known)


def needs_ground_truth(function: Callable[..., Any], style: Style) -> bool:
    """Whether it takes the ground truth without a default, and uses it: some forms must name it even if they do not."""
    name = GROUND_TRUTH_NAMES.get(style, "")
    return name in _required(function) and _uses(function, name) is True


def reads_the_row(function: Callable[..., Any]) -> bool:
    """Whether it uses more than the completion. One that does not cannot tell a right answer from a wrong one."""
    parameters = inspect.signature(function).parameters.keys() - OF_THE_COMPLETION
    bound = function.keywords if isinstance(function, partial) else {}
    return any(_uses(function, name) is not False for name in parameters - bound.keys())


def _uses(function: Callable[..., Any], name: str) -> bool | None:
    """Whether its code reads that parameter; None if it has no code to look at."""
    inner = inspect.unwrap(function.func if isinstance(function, partial) else function)
    code = getattr(inner, "__code__", None) or getattr(inspect.unwrap(type(inner).__call__), "__code__", None)
    if code is None:
        return None
    loaded = (each.argval for each in dis.get_instructions(code) if each.opname.startswith("LOAD_FAST"))
    return name in code.co_cellvars or any(name in (each if isinstance(each, tuple) else [each]) for each in loaded)


def _required(function: Callable[..., Any]) -> list[str]:
    return [key for key, each in named_parameters(function).items() if each.default is each.empty]
