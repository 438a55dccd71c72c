"""`math_answer`, and the check that a ground truth is one that it can grade against."""

import math
import re
import reprlib
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from numbers import Real
from typing import Any

from rayrl.models.reasoning import without_reasoning

from .grading.choices import true_choice
from .grading.equality import MAX_ANSWER_CHARS, equal, is_words
from .grading.extraction import marked_answers, marked_ground_truth, unmarked_answers
from .grading.notation import WORD
from .grading.prose import Kind
from .grading.quantities import read_quantity

_MAX_WORDS = 6  # of a name, a phrase such as "no real solutions", or a unit
_VERB = re.compile(r"\w (?:is|are|was|were|has|have|had|will|would|can|should|because) \S")
_CONNECTIVE = re.compile(r"\b(?:and|or|if|for|otherwise|per|mod)\b")
_OTHER_COLUMN = "Set data.answer_column to a column with the final answer alone, or choose other reward.functions"


def math_answer(completion: str, answer: Any, *, truncated: bool = False) -> float:
    r"""Returns 1.0 if the completion's final answer equals `answer` mathematically, else 0.0.

    The final answer follows the reasoning. It is in `<answer>` tags or `\boxed{}`, or else after a marker such as
    `####`, `Answer:` or "the answer is", or else the last number, unless the completion was `truncated`. Giving several
    different ones earns 0. `answer` is a number, LaTeX, a word, the letter of a choice, a worked solution that marks
    its result in one of those ways, or a list of accepted answers.
    """
    if answer is None:
        raise ValueError("math_answer needs a ground truth, and this row has none")
    if isinstance(answer, list | tuple):
        return max(math_answer(completion, accepted, truncated=truncated) for accepted in answer)
    truth, kind = _read_ground_truth(str(answer))
    text = without_reasoning(completion)
    found = marked_answers(text, kind) or ([] if truncated else unmarked_answers(text, kind))
    distinct = list(dict.fromkeys(found))
    if distinct and all(equal(truth, candidate) for candidate in distinct):
        return 1.0
    # A ground truth such as "1, -2" may be given one part at a time.
    lists = {", ".join(found), ", ".join(distinct)} if len(found) > 1 and kind != "number" else ()
    return float(any(equal(truth, parts) for parts in lists))


def ground_truth_problem(answer: Any) -> str | None:
    """Returns why `math_answer` cannot grade against this ground truth and what settles it, or None if it can."""
    if not isinstance(answer, list | tuple):
        return _problem_of_one(answer)
    if len(answer) > 1 and all(isinstance(each, Real) for each in answer):
        items = reprlib.repr(list(answer))[1:-1]
        return (
            f"the ground truth [{items}] could be alternatives, an interval or a tuple. Write alternatives as a list "
            f'of texts, such as ["{answer[0]}", "{answer[1]}"], and anything else as one text, such as "({items})"'
        )
    return next(filter(None, map(_problem_of_one, answer or [None])), None)


def _problem_of_one(answer: Any) -> str | None:
    if answer is None or (isinstance(answer, float) and math.isnan(answer)):
        return f"the ground truth is missing. {_OTHER_COLUMN}"
    if not isinstance(answer, str | Real | Decimal | Fraction):
        cause = f"is a {type(answer).__name__}, not a number or a text"
    elif re.fullmatch(r"-?\d+(?:\.\d+)?", text := str(answer)):
        return None
    elif not (truth := _read_ground_truth(text)[0]):
        cause = "is empty"
    elif re.fullmatch(r"""\[\s*(["']).*\1\s*\]|\{\s*["'].*["']\s*:.*\}""", truth):
        cause = "is a list or an object that was stored as text"
    elif _is_prose(truth):
        cause = "is prose that marks no final answer"
    else:
        return None
    return f"the ground truth {reprlib.repr(answer)} {cause}. {_OTHER_COLUMN}"


def _is_prose(truth: str) -> bool:
    """Tells whether a ground truth is a sentence, which a completion would have to repeat word for word."""
    if true_choice(truth):
        return False
    chinese = len(re.findall(r"[\u4e00-\u9fff]", truth))
    words = len(WORD.findall(_CONNECTIVE.sub("", truth))) - chinese + chinese // 2
    leads_up_to_a_number = re.search(r"[a-zA-Z]{2} [a-z]{3,} \$?\d", _CONNECTIVE.sub(",", truth)) and words > 1
    return words > _MAX_WORDS or bool(_VERB.search(truth) or leads_up_to_a_number)


@lru_cache(maxsize=256)
def _read_ground_truth(answer: str) -> tuple[str, Kind]:
    truth = marked_ground_truth(answer)
    if len(truth) > MAX_ANSWER_CHARS:
        return truth, "formula"
    if true_choice(truth):
        return truth, "choice"
    if read_quantity(truth).number is not None:
        return truth, "number"
    return truth, "words" if is_words(truth) else "formula"
