"""Loads the user's loop, loss, advantage function and filter, checks their signatures, and binds their options."""

import difflib
import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any

from rayrl import user_code
from rayrl.algorithms import ADVANTAGES, LOSSES
from rayrl.config import Config
from rayrl.errors import UserError
from rayrl.rewards.signatures import is_async

Function = Callable[..., Any]


@dataclass(frozen=True)
class _Slot:
    option: str  # that names the function
    kwargs_option: str
    arguments: tuple[str, ...]  # that rayrl passes by position
    built_in: Mapping[str, Function] = field(default_factory=dict)


_SLOTS = {  # by the argument of `rayrl.train`
    "loop": _Slot("loop", "loop_kwargs", ("run",)),
    "loss": _Slot("loss.function", "loss.kwargs", ("batch", "config"), LOSSES),
    "advantage": _Slot("loss.advantage", "loss.advantage_kwargs", ("rewards",), ADVANTAGES),
    "filter": _Slot("sampling.filter", "sampling.filter_kwargs", ("group",)),
}


@dataclass(frozen=True)
class UserFunctions:
    """Each has its keyword arguments bound, and is None if it was not given."""

    loop: Function | None = None
    loss: Function | None = None
    advantage: Function | None = None
    filter: Function | None = None
    code: dict[str, user_code.Code] = field(default_factory=dict)  # for code.json


def load_functions(config: Config, given: Mapping[str, Any]) -> UserFunctions:
    """`given` are the arguments of `rayrl.train`, which take the place of the names in the config."""
    functions, code = {}, {}
    for what, slot in _SLOTS.items():
        named, kwargs = attrgetter(slot.option, slot.kwargs_option)(config)
        function = named if given.get(what) is None else given[what]
        if function is None:
            if kwargs:
                raise UserError(f"`{slot.kwargs_option}` has no effect without `{slot.option}`.")
            continue
        if isinstance(function, str):
            function = _find(function, what, slot)
        _check_call(function, kwargs, what, slot)
        code[f"the custom {what}"] = user_code.code_of(function)
        functions[what] = partial(function, **kwargs) if kwargs else function
    return UserFunctions(**functions, code=code)


def _find(name: str, what: str, slot: _Slot) -> Any:
    if name in slot.built_in:
        return slot.built_in[name]
    if ":" in name:
        return user_code.load(name, os.getcwd(), what)
    hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, slot.built_in, n=1))
    choices = f", or one of: {', '.join(slot.built_in)}" if slot.built_in else ""
    raise UserError(f"`{slot.option}` cannot be `{name}`.{hint} Give `file.py:name` or `module:name`{choices}.")


def _check_call(function: Any, kwargs: Mapping[str, Any], what: str, slot: _Slot) -> None:
    """Refuses a function that rayrl could not call with the slot's arguments and these keyword arguments."""
    name = getattr(function, "__name__", type(function).__name__)
    arguments = ", ".join(slot.arguments)
    if not callable(function) or isinstance(function, type):
        raise UserError(f"The {what} must be a function of ({arguments}), not {function!r:.80}.")
    if is_async(function) or inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UserError(f"The {what} {name} must be a plain function, with no `async` or `yield`.")
    try:
        signature = inspect.signature(function)
    except ValueError:  # a compiled function may have none
        return
    passed = {"group": None} if what == "advantage" and "group" in list(signature.parameters)[1:] else {}
    if passed.keys() & kwargs.keys():
        raise UserError(f"`{slot.kwargs_option}.group` cannot be given: rayrl passes the scored group as `group`.")
    try:
        signature.bind_partial(**kwargs)  # first, since a misspelt name also leaves an argument missing
        signature.bind(*slot.arguments, **passed, **kwargs)
    except TypeError as error:
        raise UserError(
            f"The {what} {name}({', '.join(signature.parameters)}) cannot be called with ({arguments}) and "
            f"`{slot.kwargs_option}`: {error}."
        ) from None
