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
# The second form is what is left of gpt-oss's header once special tokens are skipped.
_FINAL_CHANNEL = re.compile(r"<\|channel\|>final\b.{0,60}?<\|message\|>|assistantfinal")


def without_reasoning(text: str) -> str:
    """What follows the reasoning, in any known markup; "" if the reasoning never ends.

    The start tag may be missing, as it is when the prompt has written it.
    """
    *channels, text = _FINAL_CHANNEL.split(text)
    if channels:
        text = re.sub(r"<\|(?:return|end)\|>\s*$", "", text)
    for tags in KNOWN_TAGS:
        text = text.rpartition(tags.end)[2]
    return "" if "<|channel|>" in text or any(tags.start in text for tags in KNOWN_TAGS) else text
