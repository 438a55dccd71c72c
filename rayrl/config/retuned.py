"""The values of a recipe that give way, chiefly to whatever relied on the recipe's released form."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_COUNTS = ("rollout.num_actors", "learner.num_actors")  # colocating would tie the two together

# By recipe and key: the options that cannot work with the new value, so that giving one brings back the default.
RETUNED: dict[str, dict[str, tuple[str, ...]]] = {
    "quickstart": dict.fromkeys(("sampling.mode", "sampling.max_staleness", "max_steps"), ()),
    "dapo_32b": {
        "cluster.colocate": _COUNTS,
        **dict.fromkeys(("rollout.gpu_memory_utilization", "learner.sequence_parallel", "reward.spread"), ()),
        **dict.fromkeys(("eval.top_p", "checkpoint.every_minutes"), ()),
    },
    "one_gpu": {"cluster.colocate": _COUNTS},
}


@dataclass(frozen=True)
class Retuned:
    """Those of a config's keys that only its recipe chose. A run that has begun keeps its own values for them."""

    values: Mapping[str, Any] = field(default_factory=dict, compare=False)  # so configs are equal if their options are

    def has(self, key: str) -> bool:
        return key in self.values
