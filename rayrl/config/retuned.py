"""The values in which a recipe differs from its released form. They give way to whatever relied on the old ones."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

# By recipe and key: the options that cannot work with the new value, so that giving one brings back the default.
RETUNED: dict[str, dict[str, tuple[str, ...]]] = {
    "quickstart": {
        "sampling.mode": ("sampling.probe_size", "sampling.max_attempts", "sampling.skip_after"),
        "sampling.max_staleness": (),
    },
    "dapo_32b": {"learner.sequence_parallel": ()},
}


@dataclass(frozen=True)
class Retuned:
    """Those of a config's keys that only its recipe chose. A run that has begun keeps its own values for them."""

    values: Mapping[str, Any] = field(default_factory=dict, compare=False)  # so configs are equal if their options are

    def has(self, key: str) -> bool:
        return key in self.values
