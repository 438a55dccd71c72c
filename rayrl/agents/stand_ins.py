"""Lets files that were written for verl or OpenRLHF be imported where that framework is not installed."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

# By framework, the modules of its documented contract. rayrl's module of the framework's name stands in for them all.
MODULES = {
    "verl": ("tools", "tools.base_tool", "tools.schemas", "tools.function_tool", "utils", "utils.rollout_trace"),
    "openrlhf": ("utils", "utils.agent", "utils.logging_utils"),
}


class _Finder(MetaPathFinder, Loader):
    def __init__(self, frameworks: list[str]) -> None:
        self._frameworks = frameworks

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        framework, _, rest = name.partition(".")
        if framework not in self._frameworks:
            return None
        if rest and rest not in MODULES[framework]:
            raise ModuleNotFoundError(
                f"{name} is one of {framework}'s internals, and rayrl stands in only for its tool and agent classes. "
                "Copy in what you need of it or, if the code reaches into the trainer, port it to an agent as "
                "docs/agents.md shows.",
                name=name,
            )
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        ours = importlib.import_module(f"{__package__}.{module.__name__.partition('.')[0]}")
        if module.__name__.count(".") == 2:
            vars(module).update({name: getattr(ours, name) for name in ours.STANDS_IN_FOR})


def install() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.append(_Finder([name for name in MODULES if name not in sys.modules and not find_spec(name)]))
