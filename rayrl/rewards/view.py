"""What reward functions may know of a group."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class GroupView:
    """A group as reward functions see it, in plain types so that a worker need not import numpy."""

    prompt: str | list[dict[str, Any]]
    prompt_text: str
    answer: Any
    source: str
    columns: Mapping[str, Any]
    completions: list[str]
    token_ids: list[Sequence[int]]
    truncated: list[bool]
    max_new_tokens: int
    raw_completions: Sequence[str] = ()  # with their special tokens
    step: int = 0  # those taken before its newest token was written
    epoch: int = 0
    max_steps: int | None = None
    episodes: Sequence["Exchange"] = ()  # if the completions are episodes; their text is then the last reply
    prompt_messages: list[dict[str, Any]] | None = None  # as the policy read them, if it read a conversation
    template_arguments: Mapping[str, Any] | None = None  # the row's `tools` and the like
    num_images: int = 0  # of the prompt
    contents: Sequence[str] = ()  # the completions without their reasoning
    openings: Sequence[str] = ()  # the start of each completion that the prompt wrote

    def only(self, indices: Sequence[int]) -> "GroupView":
        names = ("completions", "token_ids", "truncated", "raw_completions", "episodes", "contents", "openings")
        some: dict[str, Any] = {name: [row[i] for i in indices] for name in names if (row := getattr(self, name))}
        return replace(self, **some)


@dataclass(frozen=True)
class Exchange:
    """What reward functions may know of an episode."""

    messages: list[dict[str, Any]]
    num_opening: int  # of those, the prompt's
    token_ids: Sequence[int]  # from the first sampled one on, with the observations unless the history was rewritten
    extra_info: Mapping[str, Any]
    environment: Any = None  # only within the episode's own process

    @property
    def replies(self) -> str:
        """Returns all that the policy wrote, with its calls in Hermes' form, and nothing that a tool did."""
        parts = []
        for message in (each for each in self.messages[self.num_opening :] if each["role"] == "assistant"):
            calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
            parts += [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
        return "\n".join(filter(None, parts))
