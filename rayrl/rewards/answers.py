"""`math_answer`: find what a completion gives as its answer, and compare that with the gold."""

import re
from typing import Any

from .equality import DECIMAL, as_decimal, equal

NUMBER = re.compile(rf"(?:(?<![0-9a-zA-Z)])-\$?)?{DECIMAL}(?:/\d+|[eE][-+]?\d{{1,3}}\b)?")
MATH = re.compile(
    r"\$\$([^$]+)\$\$|(?<!\\)\$(?![\s<])([^$\n]+)(?<![\s\\=])\$(?!\d)|\\\((.{1,500}?)\\\)|\\\[([\s\S]{1,500}?)\\\]"
)
WORD = re.compile(r"(?<![\\{a-zA-Z])(?<!\{ )(?!(?:pi|sqrt)\b)[a-zA-Z]{2,}|[\u4e00-\u9fff]")
BETWEEN_CANDIDATES = re.compile(r"[ $%]*(?:[,;，、]|,? *and)?[ $]*|[^.\n]{0,20}(?:\bor\b|或)[^.\n]{0,20}")
MARKERS = [  # the first kind that gives an answer decides
    re.compile(r"final[_ ]answer\**\s*[:：]", re.IGNORECASE),
    re.compile(r"(?<!#)####(?!#| *\**\d+[.)]\** +\w[^.!?\n]{0,200}(?:\n|$)| *\**[^\W\d]{2})"),  # not Markdown headings
    re.compile(r"(?:\banswer|答案)\**\s*[:：]", re.IGNORECASE),
    re.compile(r"(?:^|(?<=[.!?] ))A:", re.MULTILINE),
]


def math_answer(completion: str, answer: Any) -> float:
    r"""1.0 if the completion's final answer equals `answer` mathematically, else 0.0.

    The final answer is in `<answer>` tags or `\boxed{}`, or else after `final_answer:`, `####`, `Answer:` or `A:`, or
    else the last number. Giving several different ones earns 0, as does a thought that is never closed. `answer` is a
    number, LaTeX, a worked solution that marks its result in one of those ways, or a list of accepted answers.
    """
    if answer is None:
        raise ValueError("math_answer needs a gold answer, and this row has none")
    if isinstance(answer, list | tuple):
        return max(math_answer(completion, accepted) for accepted in answer)
    gold = (_tagged(str(answer), "") or [str(answer)])[-1]
    gold = _clean((_boxed(gold) or _marked(gold) or [gold])[-1])
    text = completion.rpartition("</think>")[2].replace("−", "-")
    text = re.sub(r"\{,\}|,\\! ?", ",", text)
    if "<think>" in text:
        return 0.0
    tagged = _tagged(text, gold)
    found = [
        each for part in tagged or [text] for each in _marked_in(part, gold) or _unmarked(part, gold, bool(tagged))
    ]
    candidates = list(dict.fromkeys(map(_clean, found)))
    if not candidates:
        return 0.0
    if all(equal(gold, candidate) for candidate in candidates):
        return 1.0
    # A gold such as "1, -2" may be given one part at a time.
    return float(len(candidates) > 1 and as_decimal(gold) is None and equal(gold, ", ".join(candidates)))


def _tagged(text: str, gold: str) -> list[str]:
    """The content of each pair of answer tags, but for those that only show the form, as in <answer>...</answer>."""
    closed = (part.partition("</answer>") for part in text.split("<answer>")[1:])
    telling = r"[^\s.…]" if as_decimal(gold) is None else r"\d"
    contents = (re.sub(r"\*\*(?=\D|\d+\*\*|$)|`", "", content).strip() for content, end, _ in closed if end)
    return [content for content in contents if re.search(telling, content) and content != "and"]


def _marked_in(text: str, gold: str) -> list[str]:
    return _boxed(text) or [each for line in _marked(text) for each in _stated(line, gold)]


def _unmarked(text: str, gold: str, is_tagged: bool) -> list[str]:
    """Tags hold the answer and little else, unless the model has put its working there too."""
    if is_tagged and not MATH.search(text):
        is_prose = re.search(r"\n.*[a-zA-Z]{3} |[.。]\s", text) if as_decimal(gold) is None else WORD.search(text)
        if not is_prose:
            return [text.rpartition(" is ")[2]]
    return _last(text, gold)


def _boxed(text: str) -> list[str]:
    """The content of each box that is closed and not empty."""
    contents, start, depth = [], 0, 0
    for token in re.finditer(r"\\(?:boxed|fbox)\s*\{|\\[\\{}]|[{}]", text):
        if len(token[0]) > 2:
            start, depth = token.end(), 1
        elif depth and len(token[0]) == 1:
            depth += 1 if token[0] == "{" else -1
            if not depth and text[start : token.start()].strip():
                contents.append(text[start : token.start()])
    return contents


def _marked(text: str) -> list[str]:
    """The sentence after each marker of the first kind that occurs."""
    for marker in MARKERS:
        rests = [rest.lstrip("* \t\r\n") for rest in marker.split(text)[1:]]
        if any(rests):
            return [_first_sentence(rest) for rest in rests if rest]
    return []


def _first_sentence(text: str) -> str:
    if text.startswith(("$$", "\\[")) and (display := MATH.match(text)):
        return display[0]
    return re.split(r"\n|[.。](?:\s|$)|。|</", text, maxsplit=1)[0].replace("**", "")


def _stated(sentence: str, gold: str) -> list[str]:
    """The answers in the sentence after a marker."""
    if spans := list(MATH.finditer(sentence)):
        return [_inside(span) for span in spans]
    if as_decimal(gold) is None or not WORD.search(sentence) or re.search(r"\\[a-z]|[\^π√]", sentence):
        return [sentence.rpartition(" is ")[2]]
    # In prose, the answer is the number after the last "is" or "=", or else the first.
    links = [link.end() for link in re.finditer(r"(?:=|\bis|\bequals|是|等于)(?=[ $]*-?\d)", sentence)]
    numbers = list(NUMBER.finditer(sentence))
    start = links[-1] if links else 0
    return _listed_with(numbers, sum(number.start() < start for number in numbers), sentence) if numbers else []


def _last(text: str, gold: str) -> list[str]:
    """The last number or formula of a text that marks no answer."""
    numbers, spans = list(NUMBER.finditer(text)), list(MATH.finditer(text))
    if spans and (not numbers or spans[-1].end() > numbers[-1].start()):
        return _listed_with(spans, len(spans) - 1, text)
    if as_decimal(gold) is None and (not numbers or not WORD.search(text)):
        return text.strip().splitlines()[-1:]
    if not numbers:
        return []
    # The 3 of \frac{1}{3} or 2^3 is no answer by itself.
    word = text[: numbers[-1].end()].split()[-1] + re.split(r"\s", text[numbers[-1].end() :], maxsplit=1)[0]
    return [word] if re.search(r"\\[a-z]|[\^π√]", word) else _listed_with(numbers, len(numbers) - 1, text)


def _listed_with(matches: list[re.Match[str]], index: int, text: str) -> list[str]:
    """One match, and the neighbours that it forms a list with, as in "41 or 42"."""
    listed = [matches[index]]
    for left in range(max(index - 1, 0), min(index + 1, len(matches) - 1)):
        gap = text[matches[left].end() : matches[left + 1].start()]
        if 0 < len(gap) < 50 and BETWEEN_CANDIDATES.fullmatch(gap):
            listed.append(matches[left if left < index else left + 1])
    return [_inside(match) for match in sorted(listed, key=re.Match.start)]


def _inside(match: re.Match[str]) -> str:
    return match[match.lastindex or 0]


def _clean(text: str) -> str:
    text = text.strip()
    if span := MATH.fullmatch(text):
        text = _inside(span)
    text = re.sub(r"√(\d+|[a-z])", r"\\sqrt{\1}", text.replace("π", "\\pi "))
    return re.sub(r"\\?\$|\\! ?", "", text).replace("{,}", ",").strip().removesuffix(".")
