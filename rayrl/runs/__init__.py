"""A run's folder: its options, logs, checkpoints and models."""

from . import hub
from .checkpoints import Checkpoint
from .folder import RunFolder

__all__ = ["Checkpoint", "RunFolder", "hub"]
