"""Finds out, from short made-up conversations, how a chat template ends the assistant's turns."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from rayrl.records import Messages

MARK = "zQmarkQz"  # letters only, so that no template escapes or trims it
CALL_ID = "a1b2c3d4e"  # Mistral's templates insist on nine characters
TOOL = {
    "type": "function",
    "function": {
        "name": "tool",
        "description": "zQtoolQz",
        "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A"}}, "required": []},
    },
}
ASKING = {"role": "user", "content": "Hi"}
TAG = re.compile(r'<[^<>\s"\\]{1,60}>|<\|"\|>|\[/?[A-Z_]{2,}\]|◁[^◁▷]{1,60}▷')
_UNIT = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)
RESULT = {"role": "tool", "name": "tool", "tool_call_id": CALL_ID, "content": MARK}


def calling(arguments: Any, count: int = 1) -> Messages:
    """Returns a conversation that ends with calls of TOOL."""
    call = {"id": CALL_ID, "type": "function", "function": {"name": "tool", "arguments": arguments}}
    return [ASKING, {"role": "assistant", "content": "", "tool_calls": [call] * count}]


def common_start(text: str, other: str) -> int:
    """Returns the length of the common prefix, in whole words and tags: <think> and <tool_call> share nothing."""
    if text.startswith(other):
        return len(other)
    pairs = zip(_UNIT.finditer(text), _UNIT.finditer(other), strict=False)
    return next((a.start() for a, b in pairs if a[0] != b[0]), len(text))


@dataclass(frozen=True)
class Ending:
    """The special token that ends a turn when another follows, and when it is the last; empty if there is none."""

    middle: str = ""
    last: str = ""
    between: str = ""  # all from the turn's text to that of the next
    tail: str = ""  # all after the last turn's text


class TurnEnds:
    """Holds how a template ends replies and tool calls.
    `render` takes messages and tools, and gives "" for what the template refuses."""

    def __init__(self, render: Callable[[Messages, Any], str], specials: Sequence[str], eos: str | None) -> None:
        self._specials = set(specials)
        self._pattern = "|".join([*map(re.escape, sorted(specials, key=len, reverse=True)), "."])
        user, reply = ({"role": role, "content": MARK} for role in ("user", "assistant"))
        start: Messages = [] if render([user, reply], None) else [{"role": "system", "content": "Be brief."}]

        parts = render([*start, user, reply, user, reply], None).split(MARK)
        _, self.header, between, _, tail = parts if len(parts) == 5 else [""] * 5  # the header leads to a reply's text
        shared, middle, last = self._compare(between, tail)
        self._ends_itself = bool(shared or last)  # else the next role's token ends a turn
        self.header_tokens = [piece for piece in self._pieces(self.header) if piece in self._specials]
        after_user = next(iter(self.header_tokens), None)
        final = next((token for token in shared if tail.rstrip().endswith(token)), None)
        if closer := next((token for token in (eos, final, after_user, *shared) if token and token in shared), None):
            middle = last = closer
        self.reply = Ending(middle, last or middle, between, tail)
        self.own_header = self.header.partition(middle or "\0")[2] or self.header  # without the turn before's closer

        def called(arguments: Any, *results: dict[str, Any]) -> str:
            return render([*start, *calling(arguments), *results], [TOOL])

        text = called({"key": MARK})
        self.takes_json_text = MARK not in text or str({"key": MARK}) in text  # else it takes arguments as a dict
        arguments = f'{{"key": "{MARK}"}}' if self.takes_json_text else {"key": MARK}
        parts = called(arguments, RESULT).split(MARK)
        self.call = self._of_call(parts[1] if len(parts) == 3 else "", called(arguments).partition(MARK)[2])
        self.writes_tools = "zQtoolQz" in render([*start, user], [TOOL])
        named = {
            "type": "function",
            "function": {"name": MARK, "description": "A", "parameters": {"type": "object", "properties": {}}},
        }
        self.names_tools = self.writes_tools or MARK in render([*start, ASKING], [named])  # maybe with no description

    def of(self, message: dict[str, Any]) -> Ending:
        return self.call if message.get("tool_calls") else self.reply

    def _of_call(self, between: str, tail: str) -> Ending:
        shared, middle, last = self._compare(between, tail)
        if not between:
            return self.reply
        if self.reply.middle in shared:
            return Ending(self.reply.middle, self.reply.middle, between, tail)
        if self._ends_itself and shared and tail.rstrip().endswith(shared[-1]):
            return Ending(shared[-1], shared[-1], between, tail)
        return Ending(middle, last or middle, between, tail)

    def _compare(self, between: str, tail: str) -> tuple[list[str], str, str]:
        """Returns the special tokens in the common prefix of the two, and the first that each has after it."""
        both = self._pieces(between), self._pieces(tail)
        common = [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(*both, strict=False))]
        middle, last = (next((p for p in pieces[len(common) :] if p in self._specials), "") for pieces in both)
        return [piece for piece in common if piece in self._specials], middle, last

    def _pieces(self, text: str) -> list[str]:
        return re.findall(self._pattern, text, re.DOTALL)
