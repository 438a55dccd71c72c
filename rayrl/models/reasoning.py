"""Tells a reply's reasoning from what follows it. Reward workers import this, so it imports nothing heavy."""

import re
from typing import NamedTuple


class Tags(NamedTuple):
    """What is written before and after a reply's reasoning."""

    start: str
    end: str


THINK = Tags("<think>", "</think>")
HARMONY = Tags("<|channel|>analysis<|message|>", "<|end|>")  # gpt-oss
KNOWN_TAGS = (
    THINK,
    *(Tags(f"<{name}>", f"</{name}>") for name in ("thinking", "thought", "reasoning", "seed:think")),
    Tags("[THINK]", "[/THINK]"),
    Tags("<|channel>thought", "<channel|>"),
    Tags("◁think▷", "◁/think▷"),
    Tags("<|START_THINKING|>", "<|END_THINKING|>"),
    Tags("<|begin_of_thought|>", "<|end_of_thought|>"),
    Tags("<|inner_prefix|>", "<|inner_suffix|>"),
)
# The channels of gpt-oss, Muse and Inkling. `assistantfinal` is what is left of gpt-oss's without special tokens.
_FINAL_CHANNEL = re.compile(
    r"<\|channel\|>final\b.{0,60}?<\|message\|>|assistantfinal|to=user<\|message\|>|<\|content_text\|>"
)
_OTHER_CHANNELS = ("<|channel|>", "to=self<|message|>", "<|content_thinking|>")


def without_reasoning(text: str) -> str:
    """Returns what follows the reasoning, in any known markup; "" if the reasoning never ends.

    The start tag may be missing, as it is when the prompt has written it.
    """
    *channels, text = _FINAL_CHANNEL.split(text)
    if channels:
        text = re.sub(r"<\|(?:return|end|end_message)\|>\s*$", "", text)
    for tags in KNOWN_TAGS:
        text = text.rpartition(tags.end)[2]
    return "" if any(start in text for start in (*_OTHER_CHANNELS, *(tags.start for tags in KNOWN_TAGS))) else text
