"""Built-in rewards that are plain rules on a completion's text."""

import re
from typing import Any

from .answers import math_answer

MARKER = "final_answer:"
CHINESE = "\u3400-\u4dbf\u4e00-\u9fff"
WORD = re.compile(rf"[{CHINESE}]|[^\s{CHINESE}\u3000-\u303f，！？：；（）]+")  # Chinese has no spaces between words
REASONING = re.compile(
    r"(?<![a-z])(?:because|therefore|thus|hence|first|then|steps?)(?![a-z])|因为|所以|因此|首先|然后|步骤|推理",
    re.IGNORECASE,
)


def math_if_answered(completion: str, answer: Any, prompt_text: str, truncated: bool) -> float | None:
    """`math_answer` for data in which some rows have no answer, and for prompts that open the thought."""
    return None if answer is None else math_answer(opened_thought(prompt_text) * truncated + completion, answer)


def exact_match(completion: str, answer: Any) -> float | None:
    """1 if the completion is the answer, or one of a list of answers, but for surrounding white space."""
    if answer is None:
        return None
    accepted = answer if isinstance(answer, list | tuple) else [answer]
    return float(any(completion.strip() == str(each).strip() for each in accepted))


def regex_format(completion: str, prompt_text: str, *, pattern: re.Pattern[str]) -> float:
    return float(any(pattern.search(text) for text in {completion, opened_thought(prompt_text) + completion}))


def length(token_ids: list[int], max_new_tokens: int, *, target: int) -> float:
    return -abs(len(token_ids) - target) / max_new_tokens


def base_rl(completion: str, answer: Any) -> float:
    """Base-RL's rule. It is not clamped to 1, which would hide the bonuses on right answers."""
    _, marker, given = completion.lower().rpartition(MARKER)
    right = bool(marker) and answer is not None and given.strip() == str(answer).strip().lower() != ""
    sensible_length = 10 <= len(WORD.findall(completion)) <= 800
    return right + 0.2 * bool(marker) + (0.1 if sensible_length else -0.05) + 0.1 * bool(REASONING.search(completion))


def opened_thought(prompt_text: str) -> str:
    """The start of the reply, where a chat template writes it for the model."""
    return prompt_text[prompt_text.rindex("<think>") :] if prompt_text.rstrip().endswith("<think>") else ""
