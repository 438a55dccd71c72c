"""The share of groups that can be trained on: what it allows to launch, and when it is too low to go on."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable

from rayrl.config.sampling import SamplingConfig

_MARGIN = 2.5  # standard deviations between the groups expected to be kept and the room for them
_MAX_OVERSAMPLING = 16
_SPARE_SHARE = 0.1  # of a batch: the mixed groups that an on-policy step expects to leave over, at most
_MIN_SEEN = 24  # groups, before the rate is trusted that far


class KeepRate:
    """A moving average over the groups of the last step or two."""

    def __init__(self, config: SamplingConfig) -> None:
        self._config = config
        self._decay = 1 - 1 / max(64, 4 * config.prompts_per_step)
        # Starting from 1 makes the first launches too few rather than too many.
        self.kept = self.seen = 1.0
        self.dropped: Counter[str] = Counter()  # by verdict, since a batch's worth of groups was last kept
        self.num_kept = 0  # over the same span

    @property
    def value(self) -> float:
        return self.kept / self.seen

    def record(self, verdict: str, kept: bool) -> None:
        self.kept = self.kept * self._decay + kept
        self.seen = self.seen * self._decay + 1
        if not kept:
            self.dropped[verdict] += 1
            return
        self.num_kept += 1
        if self.num_kept >= self._span:
            self.restart_count()

    def restart_count(self) -> None:
        self.dropped, self.num_kept = Counter(), 0

    def groups_for(self, room: int) -> int:
        """The most groups to generate such that seldom more than `room` of them are kept."""
        return self._most(room, lambda n: n * self.value + self._margin(n))

    def groups_to_fill(self, room: int) -> int:
        """Groups to generate such that seldom fewer than `room` are kept, as far as the allowance for spares goes."""
        if self.seen < _MIN_SEEN:
            return room
        allowance = _SPARE_SHARE * self._config.prompts_per_step
        return self._most(room, lambda n: n * self.value - min(self._margin(n), allowance))

    def _margin(self, n: int) -> float:
        """For a binomial whose rate is itself estimated from `seen` groups."""
        return _MARGIN * math.sqrt(n * self.value * (1 - self.value) * (1 + n / self.seen))

    @staticmethod
    def _most(room: int, yield_of: Callable[[int], float]) -> int:
        return room + bisect_right(range(room + 1, room * _MAX_OVERSAMPLING + 1), float(room), key=yield_of)

    @property
    def too_low(self) -> bool:
        return (self.num_kept + self.dropped.total()) * self._config.min_keep_rate >= self._span

    @property
    def _span(self) -> int:
        # With fewer than 8, a run of bad luck would look like a low rate.
        return max(8, self._config.prompts_per_step)

    def diagnosis(self) -> str:
        dropped = self.dropped
        if dropped["filtered"] > dropped["failed"]:
            total = self.num_kept + dropped.total()
            return f"The filter keeps almost nothing: it dropped {dropped['filtered']} of the last {total} groups."
        advice = {
            "filtered": "Check the filter",
            "all_wrong": "Check that reward.functions accepts this model's answers and that sampling.max_new_tokens "
            "leaves room for them; else use easier prompts or a larger sampling.group_size",
            "all_right": "Check that reward.functions can tell answers apart; else use harder prompts or a higher "
            "sampling.temperature",
            "failed": "Most completions got no score: check reward.functions and reward.timeout",
        }[dropped.most_common(1)[0][0]]
        return (
            f"Almost no group has a gradient: of the last {self.num_kept + dropped.total()} groups, "
            f"{dropped['all_wrong']} were all wrong, {dropped['all_right']} all right, {dropped['failed']} failed "
            f"and {self.num_kept} kept. {advice}."
        )
