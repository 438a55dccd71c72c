"""Metrics as sums and counts, so that their means depend on neither ranks nor micro-batches."""

import math
from collections import defaultdict

from torch import Tensor

from rayrl.records import Metrics

from .mesh import SequenceRanks


class MetricAccumulator:
    def __init__(self) -> None:
        self.sums: Metrics = defaultdict(float)
        self.counts: Metrics = defaultdict(float)

    def add(self, name: str, total: float, count: float = 1) -> None:
        self.sums[name] += total
        self.counts[name] += count

    def add_values(self, name: str, values: Tensor) -> None:
        self.add(name, float(values.detach().sum()), values.numel())

    def over_ranks(self, ranks: SequenceRanks) -> "MetricAccumulator":
        merged = MetricAccumulator()
        for tally in ranks.once_each(self):
            for name, total in tally.sums.items():
                merged.add(name, total, tally.counts[name])
        return merged

    def means(self) -> Metrics:
        """Without those that have no finite value."""
        counted = (name for name, count in self.counts.items() if count and math.isfinite(self.sums[name]))
        return {name: self.sums[name] / self.counts[name] for name in counted}
