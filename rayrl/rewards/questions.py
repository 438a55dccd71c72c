"""What the policy read, in the forms that reward models and judges take."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rayrl.models.scored_text import Messages, text_of_turn

if TYPE_CHECKING:
    from .view import Group

Content = str | Messages


def prompt_as_read(group: Group, index: int = 0) -> Content:
    """With the system prompt and `data.prompt_template` applied. Text if the policy read no conversation."""
    if group.episodes:
        return group.episodes[index].messages[: group.episodes[index].num_opening]
    return group.prompt_messages or group.prompt_text


def replies_of(group: Group, index: int) -> Messages:
    """All that follows the prompt: in an episode, also what tools and the environment said."""
    if group.episodes:
        return group.episodes[index].messages[group.episodes[index].num_opening :]
    return [{"role": "assistant", "content": group.completions[index]}]


def for_judge(group: Group, judge: Any) -> Group:
    """The group with the prompt that the policy read. A user's judge gets it as text if the row held text, and the last
    reply of an episode. One that `reads_transcripts` gets the row's tools and whole episodes."""
    prompt = prompt_as_read(group)
    if not getattr(judge, "reads_transcripts", False):
        if isinstance(group.prompt, str) and not isinstance(prompt, str):
            prompt = "\n\n".join(map(text_of_turn, prompt))
        return replace(group, prompt=prompt)
    tools = (group.template_arguments or {}).get("tools")
    preface = f"tools: {json.dumps(tools, ensure_ascii=False, default=str)}\n" if tools else ""
    completions = [as_text(replies_of(group, index)) for index in range(len(group.completions))]
    return replace(group, prompt=preface + as_text(prompt), completions=completions)


def as_text(content: Content) -> str:
    """Each turn after its role's name; a single turn without it."""
    if isinstance(content, str):
        return content
    if len(content) == 1:
        return text_of_turn(content[0])
    return "".join(f"{turn['role']}: {text_of_turn(turn)}\n" for turn in content)


def in_both_orders(prompts: list[Content], pairs: list[tuple[str, str]], question: str) -> list[list[dict[str, str]]]:
    """Two chats per pair, the second with the responses swapped, since judges favour a position."""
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
