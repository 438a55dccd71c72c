"""Decides which prompts are generated, and which groups each step trains on."""

from .decisions import Launch, Outcome
from .policy import MAX_LAUNCHES, SamplingPolicy

__all__ = ["MAX_LAUNCHES", "Launch", "Outcome", "SamplingPolicy"]
