"""Each algorithm is a row. Nothing outside this package asks which one is running."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from .advantages import AdvantageFunction, centered, ignored, leave_one_out, standardized, unchanged
from .auxiliary import OLD, REFERENCE, AuxiliaryModel, Head
from .critic import CRITIC, Estimator, from_values
from .losses import (
    LossFunction,
    bradley_terry_loss,
    cispo_loss,
    dpo_loss,
    dppo_loss,
    gspo_loss,
    ppo_loss,
    sft_loss,
)
from .terms import POLICY_TERMS, Term, add_entropy, add_kl, report_kl


@dataclass(frozen=True)
class Algorithm:
    loss: LossFunction
    defaults: dict[str, Any]  # by dotted config key, such as the normaliser and the filter; the user's values win
    advantage: AdvantageFunction | None = None  # without one, every completion's is 1
    whiten: bool = False  # standardise the advantages over the step's tokens
    online: bool = True  # it trains on its own samples
    pairwise: bool = False  # it trains on each group's best completion against its worst
    auxiliary: tuple[AuxiliaryModel, ...] = ()
    terms: tuple[Term, ...] = ()  # applied to the loss, in order
    scales_with_advantage: bool = True  # so a zero advantage, or a tie, need not be computed
    reads_rows: bool = False  # its loss gets each completion's row of data
    head: Head = "tokens"  # of the model that it trains; the loss of a value head gets a ValueInput
    estimator: Estimator | None = None  # gives each token an advantage, from the auxiliary models' columns
    # A group's scores are compared with each other; or each has a value by itself; or they are only logged.
    scores: Literal["compared", "valued", "logged"] = "compared"
    lr: float = 1e-6  # the default of `optim.lr` when all weights are trained

    def default_lr(self, with_lora: bool) -> float:
        """An adapter starts at zero and is small, so it takes about ten times the rate."""
        return round(self.lr * 10, 12) if with_lora else self.lr

    @property
    def data(self) -> Literal["prompt", "preference", "sft"]:
        return "prompt" if self.online else "preference" if self.pairwise else "sft"


def _policy_gradient(
    loss: LossFunction,
    advantage: AdvantageFunction,
    normalizer: str,
    clip: tuple[float, float] = (0.2, 0.2),
    mode: str = "off",
    whiten: bool = False,
    more: dict[str, Any] | None = None,
) -> Algorithm:
    defaults = {
        "loss.normalizer": normalizer,
        "loss.clip_low": clip[0],
        "loss.clip_high": clip[1],
        "sampling.mode": mode,
    }
    return Algorithm(loss, defaults | (more or {}), advantage, whiten, auxiliary=(OLD,), terms=POLICY_TERMS)


ALGORITHMS = {
    "grpo": _policy_gradient(ppo_loss, standardized, "sequences"),
    "dapo": _policy_gradient(ppo_loss, standardized, "tokens", clip=(0.2, 0.28), mode="oversample"),
    "dr_grpo": _policy_gradient(ppo_loss, centered, "max_length"),
    "gspo": _policy_gradient(gspo_loss, standardized, "sequences", clip=(3e-4, 4e-4)),
    "cispo": _policy_gradient(cispo_loss, standardized, "tokens"),
    "rloo": _policy_gradient(ppo_loss, leave_one_out, "sequences"),
    "reinforce_pp": _policy_gradient(ppo_loss, centered, "tokens", whiten=True),
    "dppo": replace(_policy_gradient(dppo_loss, standardized, "tokens"), terms=(add_kl, add_entropy)),
    "ppo": replace(
        _policy_gradient(ppo_loss, unchanged, "tokens"),
        auxiliary=(OLD, CRITIC),
        estimator=from_values,
        scales_with_advantage=False,
        scores="valued",
    ),
    "distill": replace(
        _policy_gradient(ppo_loss, ignored, "tokens", more={"loss.distill_coeff": 1.0}), scores="logged", lr=1e-5
    ),
    "sft": Algorithm(sft_loss, {"loss.normalizer": "tokens"}, online=False, lr=2e-5),
    "dpo": Algorithm(dpo_loss, {}, online=False, pairwise=True, auxiliary=(REFERENCE,)),
    "online_dpo": Algorithm(
        dpo_loss,
        {"sampling.mode": "oversample", "sampling.group_size": 2},
        pairwise=True,
        auxiliary=(REFERENCE,),
        terms=(report_kl,),
    ),
    "reward_model": Algorithm(
        bradley_terry_loss, {}, online=False, pairwise=True, reads_rows=True, head="value", lr=1e-5
    ),
}
