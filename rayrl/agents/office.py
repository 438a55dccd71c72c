"""The environment of `agent_quickstart`, for the rows of `builtin:office`."""

import re

from rayrl.models.reasoning import without_reasoning


class Office:
    """Answers `boss(name)` and `room(name)`. Any other reply ends the episode, and scores 1 if it is the answer."""

    def reset(self, rooms: dict[str, str], bosses: dict[str, str], answer: str) -> None:
        self._answer = answer
        self._facts = {f"room({name})": f"{name} is in room {room}." for name, room in rooms.items()}
        self._facts |= {f"boss({name})": f"{name}'s boss is {boss}." for name, boss in bosses.items()}

    def step(self, action: str) -> tuple[str, float, bool]:
        action = without_reasoning(action)
        if lookup := re.match(r"\s*((?:boss|room)\(.*?\))", action):
            return self._facts.get(lookup[1], "There is no such person."), 0.0, False
        return "", float(re.findall(r"\d+", action) == [self._answer]), True


class OfficeWithoutLookups(Office):
    """The control: what a model scores here, it did not get from the directory."""

    def reset(self, rooms: dict[str, str], bosses: dict[str, str], answer: str) -> None:
        super().reset({}, {}, answer)
