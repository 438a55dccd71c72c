"""Options of the objective."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from rayrl.section import Section


class LossConfig(Section):
    clip_low: float = Field(0.2, ge=0, le=1)
    """The ratio is clipped below at 1 - clip_low. The default depends on `algo`."""
    clip_high: NonNegativeFloat = 0.28
    """The ratio is clipped above at 1 + clip_high. The default depends on `algo`."""
    dual_clip: float | None = Field(None, gt=1)
    """For a negative advantage A, bound the objective below by dual_clip x A; 3 is usual."""
    cispo_cap: float = Field(5.0, ge=1)
    """The cap on the ratio under `cispo`."""
    normalizer: Literal["tokens", "sequences", "max_length"] = "tokens"
    """What the sum of token terms is averaged over. The default depends on `algo`."""
    importance_cap: NonNegativeFloat = 2.0
    """Cap of the weight that corrects for stale groups and the engine's numerics; 0 turns the weight off."""
    mask_truncated: bool = False
    """Do not train on completions that were cut off at `sampling.max_new_tokens`."""
    entropy_coeff: NonNegativeFloat = 0.0
    """Weight of the entropy bonus."""
    kl_coeff: NonNegativeFloat = 0.0
    """Weight of the KL to the starting model."""
    kl_estimator: Literal["ratio_k3", "k3", "k2"] = "ratio_k3"
    """The KL's estimate at each token. `ratio_k3` has both the value and the gradient of the KL."""
    kl_target: PositiveFloat | None = None
    """Adapt `kl_coeff` so that the KL approaches this value."""
    dpo_beta: PositiveFloat = 0.1
    """DPO's beta."""
    dpo_loss: Literal["sigmoid", "ipo"] = "sigmoid"
    """The loss of a pair under `dpo` and `online_dpo`."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """For the sigmoid loss, the assumed chance that a preference is the wrong way round."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.kl_target and not self.kl_coeff:
            raise ValueError("loss.kl_target needs a loss.kl_coeff above 0 to start from")
        if self.label_smoothing and self.dpo_loss == "ipo":
            raise ValueError("loss.label_smoothing works only with loss.dpo_loss sigmoid")
        return self
