"""Decides whether a scored group is trained on.

The user's filter has the last word. Without one, a group needs variance in its scores, unless the algorithm or
`sampling.mode` trains on zero-variance groups too. A group in which too few completions got a score is never kept.
"""

from collections.abc import Callable
from dataclasses import replace

from rayrl.records import GroupSummary, ScoredGroup


def judged(
    summary: GroupSummary, group: ScoredGroup, needs_no_variance: bool, filter: Callable[[ScoredGroup], object] | None
) -> GroupSummary:
    """Returns the summary with `keep`, if the algorithm or a filter decides that. It runs where the group's text is."""
    if needs_no_variance and any(reward is not None for reward in group.rewards):
        summary = replace(summary, keep=True)
    if filter and (summary.keep or summary.verdict != "failed"):
        summary = replace(summary, keep=bool(filter(group if summary.verdict == "unscored" else group.only_scored())))
    return summary


def is_informative(summary: GroupSummary) -> bool:
    """Whether the group passes the filter, which is what the keep rate counts."""
    return summary.verdict == "mixed" if summary.keep is None else summary.keep


def is_kept(summary: GroupSummary, mode: str) -> bool:
    """Whether the group goes into a batch, under this `sampling.mode`."""
    return is_informative(summary) or (mode == "off" and summary.keep is None and summary.verdict != "failed")
