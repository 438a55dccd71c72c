"""The models that an algorithm needs beside the policy. Each one's log-probs become a column of every sample."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Role:
    """A frozen model, which reads the step's samples before the first update."""

    column: str
    option: str | None = None  # the dotted key that names the model; without one, it is the starting model


REFERENCE = Role("ref_logprobs")
# The policy before the step's updates. It needs no model of its own, and the first update's pass does its part.
OLD = Role("old_logprobs")

OLD_TRUNCATED = "old_truncated_logprobs"  # OLD also writes this: after top-k and top-p, as a sampler reports them
SAMPLER = "sampler_logprobs"  # the engine's, if one wrote the sample
