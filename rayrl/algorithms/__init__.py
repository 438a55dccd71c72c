"""The maths of each algorithm. Nothing here imports torch."""

from .advantages import ADVANTAGES, AdvantageFunction, centered, leave_one_out, standardized
from .losses import (
    LOSSES,
    LossFunction,
    LossInput,
    bradley_terry_loss,
    cispo_loss,
    dpo_loss,
    dppo_loss,
    gspo_loss,
    ppo_loss,
    sft_loss,
)
from .table import ALGORITHMS, Algorithm

__all__ = [
    "ADVANTAGES",
    "ALGORITHMS",
    "LOSSES",
    "AdvantageFunction",
    "Algorithm",
    "LossFunction",
    "LossInput",
    "bradley_terry_loss",
    "centered",
    "cispo_loss",
    "dpo_loss",
    "dppo_loss",
    "gspo_loss",
    "leave_one_out",
    "ppo_loss",
    "sft_loss",
    "standardized",
]
