"""Decides which prompts are generated, and which groups each step trains on."""

from .decisions import Launch, Outcome
from .scheduler import MAX_LAUNCHES, RolloutScheduler

__all__ = ["MAX_LAUNCHES", "Launch", "Outcome", "RolloutScheduler"]
