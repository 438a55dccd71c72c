"""Reinforcement learning for language models on Ray."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

# In a checkout, `actors`, `learners` and `configs` stand beside this package; setup.py installs them inside it.
if not (Path(__file__).parent / "actors").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

if TYPE_CHECKING:
    from rayrl import rewards
    from rayrl.api import TrainResult, evaluate, train
    from rayrl.config import Config, load_config
    from rayrl.errors import RunError, UserError

__all__ = ["Config", "RunError", "TrainResult", "UserError", "evaluate", "load_config", "rewards", "train"]

_HOMES = {
    **dict.fromkeys(("Config", "load_config"), "config"),
    **dict.fromkeys(("RunError", "UserError"), "errors"),
    **dict.fromkeys(("TrainResult", "evaluate", "train"), "api"),
}


def __getattr__(name: str) -> Any:
    """Names are imported on first use, so that `--help` and the reward workers start without Ray."""
    if name == "rewards":
        return importlib.import_module(f"{__name__}.rewards")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
