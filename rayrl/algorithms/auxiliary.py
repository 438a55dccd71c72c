"""The models that an algorithm needs beside the policy, and the names of the columns that a batch may have."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

Head = Literal["tokens", "value"]  # what a model gives at each position: log-probs, or one value


@dataclass(frozen=True)
class AuxiliaryModel:
    """A model that reads a batch before the policy is trained on it. Its output becomes a column."""

    column: str
    option: str | None = None  # the dotted key that names the model; without a name, it is the starting model
    head: Head = "tokens"
    # With one it is trained too, by the `lr` and `warmup_steps` beside `option`. From a ValueInput to [B, T].
    loss: Callable[..., Any] | None = None

    @property
    def name(self) -> str:
        """The name of its config section, and the one that `Session.forward` takes."""
        return self.option.partition(".")[0] if self.option else "reference"


REFERENCE = AuxiliaryModel("ref_logprobs")
TEACHER = AuxiliaryModel("teacher_logprobs", "teacher.name")
# The policy as it was when the batch was loaded. It needs no model of its own.
OLD = AuxiliaryModel("old_logprobs")

OLD_TRUNCATED = "old_truncated_logprobs"  # OLD also writes this: after top-k and top-p, as a sampler reports them
SAMPLER = "sampler_logprobs"  # the engine's, if one wrote the sample
TOKEN_ADVANTAGES = "advantages"  # if each token has its own
