"""The counters that a checkpoint holds of a run, and what follows from them."""

from collections.abc import Set
from dataclasses import dataclass

from rayrl import notices
from rayrl.algorithms.options import LossConfig
from rayrl.records import Metrics

from .schedules import adapt_kl_coeff


@dataclass
class RunState:
    """A checkpoint holds these fields by name."""

    kl_coeff: float
    step: int = 0
    num_rows: int = 0  # that have met their final fate
    best: float | None = None  # in checkpoints of formats 1 and 2, the score of best/
    evaluated_step: int = -1
    elapsed: float = 0.0
    ended_early: bool = False  # by a callback
    given_kl_coeff: float | None = None  # the option, from which `kl_coeff` has been adapted
    num_non_finite: int = 0  # the last steps, none of whose gradients was finite

    def count_step(self, metrics: Metrics, num_rows: int, loss: LossConfig) -> None:
        """Counts a step, and adapts the KL's weight. The weight that the step had is added to its metrics."""
        self.step += 1
        self.num_rows += num_rows
        if "policy/kl" in metrics:
            metrics["policy/kl_coeff"] = self.kl_coeff
            self.kl_coeff = adapt_kl_coeff(loss, self.kl_coeff, metrics["policy/kl"])
        if metrics.get("train/skipped_updates"):
            notices.NOT_FINITE(step=self.step)
        if metrics.get("train/empty_updates"):
            notices.ALL_MASKED(step=self.step)
        else:
            is_lost = metrics.get("train/skipped_updates") and not metrics["train/grad_norm"]
            self.num_non_finite = self.num_non_finite + 1 if is_lost else 0

    def resume_kl_coeff(self, loss: LossConfig, changed_options: Set[str]) -> None:
        """Keeps the adapted KL weight, unless the option that it began from has changed."""
        is_changed = self.given_kl_coeff != loss.kl_coeff
        if self.given_kl_coeff is None:  # formats 1 and 2
            is_changed = "loss.kl_coeff" in changed_options
        if is_changed or loss.kl_target is None:
            self.kl_coeff = loss.kl_coeff
        self.given_kl_coeff = loss.kl_coeff

    def take_best(self, changed_options: Set[str]) -> float | None:
        """Removes and returns the best score of a run that kept it only in its checkpoints, if it still holds."""
        best, self.best = self.best, None
        changed = changed_options - {"eval.every", "eval.before"}
        return None if any(name.startswith(("eval.", "data.eval_path")) for name in changed) else best
