"""Reports each kind of failure once, and marks a group in which it can be read."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from rayrl import notices
from rayrl.records import GroupSummary, ScoredGroup
from rayrl.rewards.results import Failure

MAX_KINDS = 20  # for each reward, for the tools, and for episodes
TOOLS = "A tool"  # as a name


class Fault(NamedTuple):
    place: int  # of the completion in its group
    key: str  # of its note
    name: str  # of what failed, for a notice
    failure: Failure


class Faults:
    """Remembers which kinds of failure have been reported.
    Exceptions are of one kind if they have the same type and come from the same line of the user's code."""

    def __init__(self) -> None:
        self._kinds: defaultdict[str, set[tuple[str, str]]] = defaultdict(set)  # by name
        self._shown: set[tuple[str, tuple[str, str], bool]] = set()  # evaluation writes its answers elsewhere
        self._once = notices.Once()

    def noted(
        self, summary: GroupSummary, group: ScoredGroup, faults: Iterable[Fault], evaluation: bool
    ) -> tuple[GroupSummary, ScoredGroup]:
        """Reports new kinds of fault. The first completion that has one gets its traceback as a note."""
        for place, key, name, failure in faults:
            kinds, kind = self._kinds[name], (failure.kind, failure.place)
            if kind not in kinds and len(kinds) == MAX_KINDS:
                self._once(notices.TOO_MANY_KINDS, name, name=name, count=MAX_KINDS)
            elif (name, kind, evaluation) not in self._shown:
                kinds.add(kind)
                self._shown.add((name, kind, evaluation))
                notice = notices.OUTAGE if failure.kind == "outage" else notices.FAILED
                notice = notices.TOOL_FAILED if name == TOOLS else notice
                row = f"row {group.prompt.id} of {group.prompt.source}"
                self._once(notice, (name, kind), name=name, row=row, kind=failure.kind, detail=failure.detail)
                notes, key = [dict(each) for each in group.notes], f"{key}/traceback"
                notes[place][key] = "\n\n".join(filter(None, [notes[place].get(key), failure.detail]))
                summary, group = replace(summary, has_new_fault=True), replace(group, notes=tuple(notes))
        return summary, group
