"""What runs a loop: its calls, the rollouts behind them, evaluation, checkpoints and recovery."""

from .handles import Batch, Group
from .session import Session

__all__ = ["Batch", "Group", "Session"]
