"""The maths of each algorithm. Nothing here imports torch."""

from .advantages import AdvantageFunction
from .losses import LossFunction, LossInput
from .table import ALGORITHMS, Algorithm

__all__ = ["ALGORITHMS", "AdvantageFunction", "Algorithm", "LossFunction", "LossInput"]
