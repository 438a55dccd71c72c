"""Answers that are the letter of a choice, with or without that choice's text."""

import re

_CHOICE = re.compile(
    r"(?:(?i:option|choice|letter) |选项?)?"
    r"(?:[(\[] ?(?P<enclosed>[A-Ja-j]) ?[)\]][.:]?|(?P<labelled>[A-Ja-j]) ?(?:\)|[.:](?= |$))"
    r"|(?P<capital>[A-J])(?=[,;]| [^-+*/^=<>\\]| - [A-Z])|(?P<alone>[A-Ja-j])$)(?P<text>.*)"
)
_ANOTHER = re.compile(
    r"^[ ,;/&]*(?:(?:and|or|maybe|perhaps|possibly|option|choice|或|和) ?)*\(?[A-J]\b(?! [a-z]{3}|')"
    r"|(?:^| )\([A-Ja-j]\)|(?:^|, | or )[A-J][.)](?: |$)| [A-J]\) \S"
    r"|\bor (?:(?:maybe|perhaps|possibly|option|choice) )*[A-J]\b"
)
_REJECTED = re.compile(r" ?(?:is (?:not|wrong|incorrect|false)|isn't|cannot|can't)\b")
_RULED_OUT = re.compile(r",? \(?(?:and |but )?(?:not|rather than) .*")


def read_choice(text: str) -> tuple[str, str] | None:
    """Returns the one letter that is chosen, as a capital, and the text that follows it;
    None if it is not one letter."""
    if not (match := _CHOICE.fullmatch(text)):
        return None
    rest = match["text"]
    is_sentence = match["capital"] in ("A", "I") and re.match(r" (?!is\b)[a-z]", rest)
    is_formula = re.match(r" ?[+*/^=]|\(", rest)
    is_about_others = re.match(r" (?:[bB]oth|[eE]ither|[nN]either|[oO]nly) | [A-J] (?:and|only)\b", rest)
    is_hedge = _ANOTHER.search(_RULED_OUT.sub("", rest)) and not is_about_others
    if is_sentence or is_formula or is_hedge or _REJECTED.match(rest):
        return None
    letter = match["enclosed"] or match["labelled"] or match["capital"] or match["alone"]
    return letter.upper(), rest.strip()


def true_choice(truth: str) -> tuple[str, str] | None:
    """Reads a ground truth as `read_choice` does, but text counts only after a label,
    since "a b" and "(a) x" are formulas."""
    is_choice = re.fullmatch(r"[(\[]? ?[A-Ja-j] ?[)\].]?|\(? ?[A-J] ?\) .+|[A-J]\. .+", truth)
    return read_choice(truth) if is_choice else None
