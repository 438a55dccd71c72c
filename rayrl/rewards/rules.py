"""Built-in rewards that are plain rules on a completion's text."""

import math
import re
from typing import Any

from rayrl.models.reasoning import KNOWN_TAGS

from .answers import math_answer

MARKER = "final_answer:"
CHINESE = "\u3400-\u4dbf\u4e00-\u9fff"
WORD = re.compile(rf"[{CHINESE}]|[^\s{CHINESE}\u3000-\u303f，！？：；（）]+")  # Chinese has no spaces between words
REASONING = re.compile(
    r"(?<![a-z])(?:because|therefore|thus|hence|first|then|steps?)(?![a-z])|因为|所以|因此|首先|然后|步骤|推理",
    re.IGNORECASE,
)


def math_if_answered(completion_content: str, answer: Any, truncated: bool) -> float | None:
    """Scores as `math_answer` does, but gives None for a row with no answer."""
    return None if is_blank(answer) else math_answer(completion_content, answer, truncated=truncated)


def exact_match(completion_content: str, answer: Any) -> float | None:
    """Gives 1 if the reply is the answer, or one of a list of answers,
    but for its reasoning and surrounding white space."""
    if is_blank(answer):
        return None
    accepted = answer if isinstance(answer, list | tuple) else [answer]
    return float(any(completion_content.strip() == str(each).strip() for each in accepted))


def regex_format(completion: str, prompt_text: str, *, pattern: re.Pattern[str]) -> float:
    """Gives 1 if the completion holds the pattern.
    If the prompt opened the reasoning, the pattern may be written with that tag or without."""
    opened = next((tags.start for tags in KNOWN_TAGS if prompt_text.rstrip().endswith(tags.start)), None)
    sampled = completion.removeprefix(prompt_text[prompt_text.rindex(opened) :]) if opened else completion
    return float(any(pattern.search(text) for text in {completion, sampled}))


def length(token_ids: list[int], max_new_tokens: int, *, target: int) -> float:
    return -abs(len(token_ids) - target) / max_new_tokens


def base_rl(completion: str, completion_content: str, answer: Any) -> float:
    """Scores by Base-RL's rule. It is not clamped to 1, which would hide the bonuses on right answers."""
    _, marker, given = completion_content.lower().rpartition(MARKER)
    right = bool(marker) and answer is not None and given.strip() == str(answer).strip().lower() != ""
    sensible_length = 10 <= len(WORD.findall(completion)) <= 800
    return right + 0.2 * bool(marker) + (0.1 if sensible_length else -0.05) + 0.1 * bool(REASONING.search(completion))


def is_blank(answer: Any) -> bool:
    """Tells whether a row has no ground truth."""
    if isinstance(answer, str | list | tuple):
        return not (answer.strip() if isinstance(answer, str) else answer)
    return answer is None or (isinstance(answer, float) and math.isnan(answer))
