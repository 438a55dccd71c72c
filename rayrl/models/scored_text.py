"""The text that a reward model reads. Its training and its later scoring both ask this, so that they agree."""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from rayrl.errors import Unusable

if TYPE_CHECKING:
    from .chat import Chat

Messages = list[dict[str, Any]]  # as in records.py, which reward workers do not import since it needs NumPy

MARK = "zQscoredQz"  # letters only, so that no template escapes or trims it
_ASKERS, _ANSWERERS = "Human|User|Instruction", "Assistant|Response"


def transcript_turns(text: str) -> Messages | None:
    """Returns the turns of `Human: ... Assistant: ...` text, whose last is the assistant's; None for other text.

    Only the names that it first uses, set off as they are there, begin a turn. What comes before them is the system's.
    """
    for gap in (r"\n\n", r"\n", r"\s|(?=###)"):
        start = rf"(?:\A\s*|{gap})(?:### ?)?"
        asker, answerer = (re.search(rf"{start}({names}):", text) for names in (_ASKERS, _ANSWERERS))
        if not (asker and answerer) or ("\\s" in gap and asker.start()):
            continue
        preamble, *parts = re.split(rf"{start}({asker[1]}|{answerer[1]}):", text)
        system = re.sub(r"\A(?:### ?)?System:", "", preamble.strip()).strip()
        turns = [
            {"role": "user" if name == asker[1] else "assistant", "content": content.strip()}
            for name, content in zip(parts[::2], parts[1::2], strict=True)
        ]
        if turns[-1]["role"] == "assistant":
            return [{"role": "system", "content": system}] * bool(system) + turns
    return None


def turns_of_prompt(prompt: str | Messages) -> Messages | None:
    """Returns the messages of a prompt whose text, or last user turn, is a transcript up to `Assistant:`; else None."""
    *earlier, last = _as_messages(prompt)
    turns = transcript_turns(last["content"]) if last["role"] == "user" else None
    if not turns or turns[-1]["content"] or (earlier and turns[0]["role"] == "system"):
        return None
    return [*earlier, *turns[:-1]]


class ScoredText:
    def __init__(self, chat: "Chat") -> None:
        self._render, self._specials = chat.render, tuple(chat.special_ids)

    def of(self, prompt: str | Messages, replies: Messages, arguments: Mapping[str, Any]) -> str:
        """Returns the text that a reward model scores. `arguments` are the row's `tools` and the like.
        A template loses neither those nor a system message: what it has no place for goes into the first turn."""
        if isinstance(prompt, str) and prompt.startswith(self._specials):  # it is templated already
            return prompt + "".join(turn["content"] for turn in replies) + self._closing
        if turns := turns_of_prompt(prompt):  # the space after `Assistant:` is the transcript's
            replies = [turn | {"content": turn["content"].strip()} for turn in replies]
        messages = [*(turns or _as_messages(prompt)), *replies]
        if arguments.get("tools") and not self._writes_tools:
            tools = json.dumps(arguments["tools"], ensure_ascii=False, default=str)
            arguments = {key: value for key, value in arguments.items() if key != "tools"}
            messages = _with_preface(messages, f"Tools: {tools}")
        if messages[0]["role"] == "system" and not self._writes_system:
            messages = _with_preface(messages[1:], messages[0]["content"])
        if not self._writes_calls:
            messages = list(map(_with_calls_as_text, messages))
        return self._render(messages, arguments)

    @cached_property
    def _closing(self) -> str:
        return self._render([_turn("user", "Hi"), _turn("assistant", MARK)], {}).rpartition(MARK)[2]

    @cached_property
    def _writes_system(self) -> bool:
        return self._writes([_turn("system", MARK), _turn("user", "Hi"), _turn("assistant", "Hello")], {})

    @cached_property
    def _writes_tools(self) -> bool:
        function = {"name": "tool", "description": MARK, "parameters": {"type": "object", "properties": {}}}
        tools = [{"type": "function", "function": function}]
        return self._writes([_turn("user", "Hi"), _turn("assistant", "Hello")], {"tools": tools})

    @cached_property
    def _writes_calls(self) -> bool:
        call = {"id": "a1b2c3d4e", "type": "function", "function": {"name": MARK, "arguments": {}}}
        return self._writes([_turn("user", "Hi"), _turn("assistant", "") | {"tool_calls": [call]}], {})

    def _writes(self, messages: Messages, arguments: Mapping[str, Any]) -> bool:
        try:
            return MARK in self._render(messages, arguments)
        except Unusable:
            return False


def text_of_turn(turn: Mapping[str, Any]) -> str:
    """Returns a turn's content, and then each of its tool calls as JSON."""
    calls = (json.dumps(call.get("function", call), ensure_ascii=False) for call in turn.get("tool_calls") or ())
    return "\n".join(filter(None, [turn["content"], *calls]))


def _with_calls_as_text(turn: dict[str, Any]) -> dict[str, Any]:
    if turn["role"] == "tool":
        return _turn("user", turn["content"])
    return _turn(turn["role"], text_of_turn(turn)) if turn.get("tool_calls") else turn


def _with_preface(messages: Messages, text: str) -> Messages:
    first, *rest = messages
    return [first | {"content": f"{text}\n\n{first['content']}"}, *rest]


def _as_messages(prompt: str | Messages) -> Messages:
    return [_turn("user", prompt)] if isinstance(prompt, str) else prompt


def _turn(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}
