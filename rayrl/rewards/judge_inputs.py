"""Puts what the policy read and wrote into the forms that reward models and judges take."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rayrl.models.scored_text import Messages, text_of_turn

if TYPE_CHECKING:
    from .view import GroupView

Content = str | Messages


def prompt_as_read(group: GroupView, index: int = 0) -> Content:
    """Returns the prompt with the system prompt and `data.prompt_template` applied.
    It is text if the policy read no conversation."""
    if group.episodes:
        return group.episodes[index].messages[: group.episodes[index].num_opening]
    return group.prompt_messages or group.prompt_text


def replies_of(group: GroupView, index: int) -> Messages:
    """Returns all messages that follow the prompt: in an episode, also what tools and the environment said."""
    if group.episodes:
        return group.episodes[index].messages[group.episodes[index].num_opening :]
    return [{"role": "assistant", "content": group.completions[index]}]


def rendered_prompt(group: GroupView, index: int) -> str:
    """Returns the row's prompt as it was rendered, unless an environment or agent asked something else."""
    opening = prompt_as_read(group, index)
    if not group.episodes or isinstance(opening, str) or opening == group.prompt_messages:
        return group.prompt_text
    asked = (turn["content"].strip() for turn in opening if turn["role"] != "system")
    return group.prompt_text if all(text in group.prompt_text for text in asked) else as_text(opening).rstrip() + "\n"


def query_of(group: GroupView, index: int) -> str:
    """Returns the prompt and all that followed it, as text. A single reply keeps its special tokens."""
    replies, opening = replies_of(group, index), group.openings[index] if group.openings else ""
    raw = group.raw_completions[index] if group.raw_completions else group.completions[index].removeprefix(opening)
    return rendered_prompt(group, index) + (as_text(replies) if len(replies) > 1 else raw)


def for_judge(group: GroupView, judge: Any) -> GroupView:
    """Returns the group with the prompt that the policy read. A user's judge gets it as text if the row held text, and
    the last reply of an episode. One that `reads_transcripts` gets the row's tools and whole episodes."""
    prompt = prompt_as_read(group)
    if not getattr(judge, "reads_transcripts", False):
        if isinstance(group.prompt, str) and not isinstance(prompt, str):
            prompt = "\n\n".join(map(text_of_turn, prompt))
        return replace(group, prompt=prompt)
    completions = [as_text(replies_of(group, index)) for index in range(len(group.completions))]
    return replace(group, prompt=tools_as_text(group) + as_text(prompt), completions=completions)


def tools_as_text(group: GroupView) -> str:
    tools = (group.template_arguments or {}).get("tools")
    return f"tools: {json.dumps(tools, ensure_ascii=False, default=str)}\n" if tools else ""


def as_text(content: Content) -> str:
    """Writes each turn after its role's name; a single turn without it."""
    if isinstance(content, str):
        return content
    if len(content) == 1:
        return text_of_turn(content[0])
    return "".join(f"{turn['role']}: {text_of_turn(turn)}\n" for turn in content)


def in_both_orders(prompts: list[Content], pairs: list[tuple[str, str]], question: str) -> list[list[dict[str, str]]]:
    """Returns two chats per pair, the second with the responses swapped, since judges favour a position."""
    return [
        [
            {
                "role": "user",
                "content": f"Compare two responses to a request.\n\n<request>\n{as_text(prompt)}\n</request>\n\n"
                f"<response A>\n{first}\n</response A>\n\n<response B>\n{second}\n</response B>\n\n"
                f"{question} Reply with one letter, A or B.",
            }
        ]
        for prompt, pair in zip(prompts, pairs, strict=True)
        for first, second in (pair, pair[::-1])
    ]
