"""Reads the answers out of a sentence or two of prose, minding what denies a value and what offers another."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from .choices import read_choice
from .notation import DECIMAL, FUNCTIONS, MATH_SPAN, WORD, bare
from .quantities import read_quantity

Kind = Literal["number", "formula", "words", "choice"]  # of the ground truth, and so of what is looked for

SENTENCE_END = re.compile(r"\n|(?<![.\d]\.)(?<!\bsq)[.?](?:\s|$)|(?<=[a-z]{2})!(?:\s|$)|(?<=\d)! (?=[A-Z])|</")
MAYBE = (
    r"(?:(?:maybe|perhaps|possibly|probably|else|even|rather|alternatively|is it|it's|it is|it \w+ (?:also )?be),? )*"
)
DENIAL = re.compile(
    r"(?:(?:\bnot|n't|\bnever|\bcannot|\bneither|\bnor)"
    r"(?: (?:be|equal|equals|to|exactly|simply|actually|a|the|option))*"
    r"|\b(?:anything but|except|other than|rather than|instead of|different from)|不是|不等于|不为"
    r"|(?:(?:\bnot|n't) (?:think|believe|true)|\bdoubt|\bno way)[^,.;\n]{0,30})[ :$(\\]*$",
    re.IGNORECASE,
)

_OPERATOR_COMMANDS = "times|cdot|div|pm|mp|[lg]eq?|neq|approx|in|cup|implies"
_OPERATOR = rf"[-+*/^=<>]|\\(?:{_OPERATOR_COMMANDS})(?![a-zA-Z])"
_OPERAND = (
    rf"\\?[$€£¥₹]|\\(?!(?:{_OPERATOR_COMMANDS})\b)[a-zA-Z]+|\d+ (?=\d+/\d)|{DECIMAL}"
    rf"|(?<=\d)[a-zA-Z]+|(?<![a-zA-Z])(?:{FUNCTIONS})\b|(?<![a-zA-Z'])[a-zA-Z](?![a-zA-Z])"
    r"|[(\[][-\d. ]+(?:,[-\d. ]+)+[)\]]"
    r"|\\?[{}]|[()_%¢!|]|(?<=\d):(?=\d)|(?<=\b[a-zA-Z])'+(?![a-z])"
)
# A formula without delimiters. It goes on across a space only beside an operator or a command.
_FORMULA = re.compile(rf"(?:(?:{_OPERATOR}) ?|{_OPERAND})(?: ?(?:{_OPERATOR}) ?|{_OPERAND}| (?=\\[a-zA-Z]|%))*")
_JOINS = re.compile(rf" ?(?:{_OPERATOR}|x )")
_LABEL = re.compile(
    r"(?: ?(?!(?:or|and|but|so|to|is|are|was|not|which|that|because|since|as|if|when|with|for|after|than|from)\b"
    r"|(?:in|of|on|at|by|the|x|equals|maybe|perhaps|possibly) )"
    r"(?:(?<= )[a-zA-Z]+(?:[/&-][a-zA-Z]+)?(?: ?\^\{?-?\d\}?)?(?![a-zA-Z']| ?[=(]\d)|/[a-zA-Z]{3,}|[万亿千百元])){0,4}"
)
_INEXACT = re.compile(
    r"\b(?:(?:more|less|greater|fewer|larger|smaller|bigger|higher|lower) than(?: or equal to)?"
    r"|(?:root|half|third|square|reciprocal|multiple) of|(?:is|be|one) (?:over|under|above|below|twice)) $",
    re.IGNORECASE,
)
_BOUND = re.compile(r"(?:at (?:least|most)|up to|over|under|above|below|twice|almost|nearly)\b")
_DISOWNED = re.compile(
    r" (?:or (?:more|less|fewer|higher|lower|above|below)\b|is (?:not the|wrong|incorrect)|isn't the)"
)
_REFERENCE = re.compile(r"\b(?:step|equation|eq\.|line|part|problem|question|case|figure|page) #?$", re.IGNORECASE)
_SETTING = re.compile(r"(?:\b(?:[iI]n|[aA]fter|[oO]ver|[tT]he)|^For) $")  # leads to a number of the question
_ASIDE = re.compile(r"(?:^| |(?<=\n))\((?!or\b|maybe|perhaps|possibly)(?=[^()]*[a-zA-Z]{3})[^()\\\n]{3,200}\)")
_OFFERS_ANOTHER = re.compile(
    r"[ $]*(?:[,;]|,? *and|和)?[ $]*|[^.\n]{0,20}(?:\b(?:or|maybe|perhaps|possibly)\b|或)[^.\n]{0,20}"
)
_METRES_OR_GRAMS = re.compile(r"(?<![$\d.,])([\d.,]+)([mg])\b")  # in prose, the m of 18m is no variable
_ROUNDED = re.compile(r"approx|about|roughly|around")
_LINK = re.compile(r"(?:\b(?:is|are|equals|be)|:|是|等于|为) ?$")
_NEXT_CLAUSE = re.compile(
    r"[,;]? \(?(?:which|because|since|where|when|given|as|i\.e|that is)\b| [—-] (?=[a-zA-Z]{3})|—"
)
_YES_OR_NO = re.compile(r"^(yes|no|true|false), (?!or\b|yes|no\b|true|false).*", re.IGNORECASE)
_OPENING = r"(?:(?:about|approximately|roughly|around|exactly|just|simply|indeed|then|thus|therefore|equal to),? )*"
_SMALL = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_NUMBER_WORDS = {word: value for value, word in enumerate(f"{_SMALL} seventeen eighteen nineteen".split())} | {
    f"{tens}{ones}": 10 * ten + one
    for ten, tens in enumerate(["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"], 2)
    for one, ones in enumerate(["", *(f"-{word}" for word in _SMALL.split()[1:10])])
}


class Mention(NamedTuple):
    """A number or a formula in prose, with the words that label it."""

    text: str
    start: int
    end: int
    is_asserted: bool  # false in "not 42" and "more than 42"


def stated(sentence: str, kind: Kind, *, plainly: bool = False) -> list[str]:
    """Returns the answers in a sentence that follows a marker.

    `plainly` asks for a sentence that opens with its answer or ends in "is" and its answer, and gives none for others.
    """
    sentence = re.sub(rf"^{_OPENING}", "", sentence.strip())
    if kind in ("words", "choice"):
        return _stated_in_words(sentence, kind, plainly)
    if (spelled := _NUMBER_WORDS.get(bare(sentence).lower().replace(" ", "-"))) is not None:
        return [str(spelled)]
    if _is_only_math(whole := bare(re.sub(r"(?<=\d)!$", "", sentence) if kind == "number" else sentence)):
        return [whole] if kind == "formula" or re.search(r"\d", whole) else []
    sentence = _without_asides(sentence)
    mentions = _mentions(sentence, kind)
    if _BOUND.match(sentence) or not mentions:
        return [sentence] if re.search(r"\d", sentence) and _BOUND.match(sentence) else []
    asserted = [mention for mention in mentions if mention.is_asserted]
    linked = [each for each in asserted if "=" in each.text or _LINK.search(sentence[: each.start][-10:])]
    opens = bool(asserted) and not asserted[0].start
    if (opens or linked) and (clause := _NEXT_CLAUSE.search(sentence, (asserted if opens else linked)[0].end)):
        linked = [mention for mention in linked if mention.start < clause.start()]
    if linked and (not opens or re.search(r"[=+*]|\b(?:plus|minus|times|of|so)\b", sentence[: linked[-1].end])):
        return _with_alternatives(mentions, linked[-1], sentence)
    if not asserted or (plainly and not opens):
        return []
    chosen = next((each for each in asserted if not _SETTING.search(sentence[: each.start])), asserted[0])
    if re.match(r" to (?:\$?\d|the power)", sentence[chosen.end :]):
        return [sentence]
    return _with_alternatives(mentions, chosen, sentence)


def last_stated(text: str, kind: Kind) -> list[str]:
    """Returns the last answer of a text that marks none."""
    *_, line_before, last_line = f"\n{text.strip()}".split("\n")
    if kind == "choice" and all(re.match(r"\(?[A-J][.)] ", line) for line in (line_before, last_line)):
        return []  # a list of the options
    if kind in ("words", "choice"):
        sentences = [each for each in SENTENCE_END.split(last_line) if each.strip()]
        ending = last_line if not sentences or read_choice(bare(last_line)) else sentences[-1]
        spans = MATH_SPAN.findall(ending)
        is_one_formula = (
            len(spans) == 1 and bare(ending).endswith(bare(spans[0])) and not re.search(r"not|n't|or", ending)
        )
        return _stated_in_words(spans[0] if is_one_formula else ending, kind, plainly=False)
    if kind == "formula" and _is_only_math(whole := bare(last_line)) and re.search(r"\w", whole):
        return [whole]
    text = _without_asides(text)
    mentions = _mentions(text, kind)
    for mention in reversed(mentions):
        if SENTENCE_END.search(text, mention.end, mentions[-1].start):
            break
        if mention.is_asserted:
            return _with_alternatives(mentions, mention, text)
    return []


def opening_answers(text: str, kind: Kind) -> list[str]:
    """Returns the answers in the first sentence of a text, if it opens with one."""
    sentence = first_sentence(text)
    if kind == "words" or _ROUNDED.match(sentence):
        return []
    return stated(sentence, kind, plainly=True) if kind == "choice" or re.match(r"[-$\\\d]", sentence) else []


def first_sentence(text: str) -> str:
    """Returns the text up to the first sentence end that is outside a formula."""
    spans = [span.span() for span in MATH_SPAN.finditer(text)]
    ends = (end.start() for end in SENTENCE_END.finditer(text))
    return text[: next((end for end in ends if not any(start <= end < stop for start, stop in spans)), len(text))]


def _is_only_math(text: str) -> bool:
    return not WORD.search(re.sub(r"\b(?:and|or|mod)\b", "", text)) and bool(text)


def _stated_in_words(sentence: str, kind: Kind, plainly: bool) -> list[str]:
    sentence = bare(sentence)
    clause = bare(_NEXT_CLAUSE.split(sentence)[0]).removesuffix("!")
    clause = _YES_OR_NO.sub(r"\1", re.sub(r"^(?:So|Thus|Therefore|Hence),? ", "", clause))
    after_link = re.sub(r"^.*\b(?:is|are|choose|pick|matches|corresponds to)\b:? ", "", clause)
    if kind == "words":
        return [_YES_OR_NO.sub(r"\1", after_link)] if clause else []
    for text in (clause, after_link):
        if read_choice(text):
            return [text]
    return [clause] if clause and (not plainly or re.match(r"\(?[A-J]\b(?! [a-z]{3})|[-\d\\]", clause)) else []


def _without_asides(text: str) -> str:
    """Returns the text without remarks in brackets, as in "7 (see step 2)", unless its only digits are there."""
    shorter = _ASIDE.sub("", text)
    return shorter if re.search(r"\d", shorter) else text


def _formulas(text: str) -> Iterator[re.Match[str]]:
    """Yields each formula in delimiters, and each bare one between them."""
    position = 0
    for delimited in MATH_SPAN.finditer(text):
        yield from _FORMULA.finditer(text, position, delimited.start())
        yield delimited
        position = delimited.end()
    yield from _FORMULA.finditer(text, position)


def _mentions(text: str, kind: Kind) -> list[Mention]:
    telling = re.compile(r"\d" if kind == "number" else r"\d|\\[a-z]|\w ?[-+*/^=] ?\w")
    mentions: list[Mention] = []
    for found in _formulas(text):
        start, end = found.span()
        if not (telling.search(found[0]) or (kind == "formula" and found.re is MATH_SPAN)):
            continue
        before = text[max(start - 60, 0) : start]
        formula = _trimmed(found[0], is_bullet=before.endswith(("\n", "Answer ", "Total ")) or not before)
        is_in_a_label = mentions and start < mentions[-1].end  # the 2 of "5 cm^2"
        if "=" not in formula and (is_in_a_label or _REFERENCE.search(before)):
            continue
        if kind == "number" and found.re is _FORMULA:
            formula = _METRES_OR_GRAMS.sub(r"\1 \2", formula)
        label = _LABEL.match(text, end - found[0].endswith((" ", "/")))
        assert label
        if before.endswith("-") and not re.search(r"\w-$", before):
            formula = f"-{formula}"
        is_asserted = not (DENIAL.search(before) or _INEXACT.search(before) or _DISOWNED.match(text, label.end()))
        mention = Mention(bare(formula + label[0]), start, label.end(), is_asserted)
        if (
            mentions
            and _JOINS.match(text, mentions[-1].end, start + 7)
            and not text[mentions[-1].end : start].strip(" x")
        ):
            earlier = mentions.pop()  # as in "7 years - 3 years = 4 years"
            mention = earlier._replace(text=bare(text[earlier.start : mention.end]), end=mention.end)
        mentions.append(mention)
    return mentions


def _trimmed(formula: str, is_bullet: bool) -> str:
    """Strips the punctuation around a formula."""
    formula = bare(formula.removeprefix("- ") if is_bullet else formula).rstrip("!|-*/<> ").lstrip("|*/ ")
    if formula.count("(") != formula.count(")") and "," not in formula:
        formula = formula.removeprefix("(") if formula.count("(") > formula.count(")") else formula.removesuffix(")")
    return formula


def _with_alternatives(mentions: list[Mention], chosen: Mention, text: str) -> list[str]:
    """Returns one mention and the neighbours that it forms a list with, as in "41 or 42"."""

    def are_listed(left: Mention, right: Mention) -> bool:
        gap = text[left.end : right.start]
        if not (left.is_asserted and right.is_asserted and _OFFERS_ANOTHER.fullmatch(gap)) or _ROUNDED.search(gap):
            return False
        if re.match(r"[$(]*\d.*=", right.text) and "=" not in left.text:  # "in week 3, 40 + 2 = 42"
            return False
        ours, theirs = read_quantity(left.text[-100:]).unit, read_quantity(right.text[-100:]).unit
        differ_in_unit = bool(ours.known and theirs.known and ours.known != theirs.known)
        if re.search("or|maybe|perhaps|possibly|或", gap):
            return not differ_in_unit  # "2 hours, or 120 minutes" says one thing twice
        ours, theirs = (read_quantity(each.text[-100:].replace("$", "")).unit for each in (left, right))
        return not ours.above or ours == theirs or (differ_in_unit and "," not in gap and left.text.count(" ") == 1)

    first = last = mentions.index(chosen)
    while first and are_listed(mentions[first - 1], mentions[first]):
        first -= 1
    while last + 1 < len(mentions) and are_listed(mentions[last], mentions[last + 1]):
        last += 1
    return [mention.text for mention in mentions[first : last + 1]]
