"""The `loss` section stands with the algorithms, which are what reads it."""

from rayrl.algorithms.options import LossConfig

__all__ = ["LossConfig"]
