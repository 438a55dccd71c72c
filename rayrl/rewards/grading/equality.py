"""Decides whether a candidate says the same as the ground truth.
Both are in the notation that `plain` and `bare` give."""

import math
import re
from fractions import Fraction
from itertools import accumulate

from .choices import read_choice, true_choice
from .formulas import same_formula
from .notation import DECIMAL, WORD
from .quantities import Quantity, read_number, read_quantity

MAX_ANSWER_CHARS = 1000  # a longer answer is compared only as text

_SEPARATOR = r",? ?\b(?:and|or)\b|[;或和]|,"
_THOUSANDS = re.compile(r"(?<![\d,.])\d{1,3}(?:,\d{3})+(?!,?\d)")
_RELATION = re.compile(r"[<>]|\\(?:[lg]eq?(?:slant)?|[lg]t|neq|in|notin)(?![a-zA-Z])")
_IMPLIES = re.compile(r"\\(?:implies|Rightarrow|therefore)")
_PROBABILITY = re.compile(r"^P\([^()]*\) ?= ?")  # the relation in P(X > 3) is no part of the answer
_STANDS_FOR_SEVERAL = re.compile(r"\\(?:pm|mp|cup|mathbb)")
_ARITHMETIC = re.compile(r"(?:[-+*/()\d.,\s]|\\times|\\cdot|\\div)+")
_VARIABLE = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z](?![a-zA-Z])")
_WORDS = re.compile(
    r"[^\W\d_]{4,}|[A-Z][a-z]{2}|[nN]o|[oO]n|yes|odd|red|YES|NO|[^\W\d_]{2,}(?:[ ,'.-]+[^\W\d_]+)+|[\u4e00-\u9fff]+"
)
_CLOCK = re.compile(r"([01]?\d|2[0-4]):([0-5]\d)")
_BASE = re.compile(r"[0-9A-F]*\d[0-9A-F]* ?_\{? ?(\d+) ?\}?")


def equal(truth: str, candidate: str) -> bool:
    """Tells whether the candidate has the ground truth's value, unit, relation and number of parts."""
    if truth == candidate or not truth or not candidate:
        return truth == candidate != ""
    if max(len(truth), len(candidate)) > MAX_ANSWER_CHARS:
        return False
    if choice := true_choice(truth):
        if chosen := read_choice(candidate):
            return chosen[0] == choice[0]
        if choice[1] or truth.isupper():
            return equal(choice[1], candidate)
    if is_words(truth) and not re.search(r"[=\\]", candidate) and len(_parts(truth)) == 1:
        return _letters(truth) == _letters(candidate)
    if not _IMPLIES.search(truth):
        candidate = _IMPLIES.split(candidate)[-1].strip()
    if "=" not in truth:
        candidate = _PROBABILITY.sub("", candidate)
    if len(_parts(truth)) > 1 or len(_parts(candidate)) > 1 or _opened(truth) or _opened(candidate):
        return _same_collection(truth, candidate)
    if _RELATION.search(truth + " " + candidate):
        return read_quantity(truth).number is None and same_formula(truth, candidate)
    return _same_statement(truth, candidate)


def is_words(text: str) -> bool:
    """Tells whether it is a word or a name, which math-verify would read as a product of its letters."""
    return bool(_WORDS.fullmatch(text)) and not re.match(r"(?:sin|cos|tan|log|ln) ", text)


def _letters(text: str) -> list[str]:
    return [word for word in re.findall(r"\w+", text.casefold()) if word not in ("the", "an")]


def _parts(text: str, *, has_thousands: bool = True) -> list[str]:
    """Returns the items of a list, split where no bracket is open."""
    if has_thousands:
        text = _THOUSANDS.sub(lambda number: number[0].replace(",", "\0"), text)
    parts, start, depth = [], 0, 0
    for token in re.finditer(rf"([(\[{{]|\\langle)|([)\]}}]|\\rangle)|{_SEPARATOR}", text):
        depth += bool(token[1]) - bool(token[2])
        if not depth and not token.lastindex:
            parts.append(text[start : token.start()])
            start = token.end()
    return [part.replace("\0", ",").strip() for part in (*parts, text[start:]) if part.strip()]


def _opened(text: str) -> tuple[str, list[str]] | None:
    """Returns the two brackets and the items of a tuple, an interval or a set."""
    match = re.fullmatch(r"([(\[]|\\?\{)(.*?)([)\]]|\\?\})", text)
    if not match or re.search(r"\\cup|\\cap|\\mid|\\times ?[(\[]|[|:]", match[2]):
        return None
    if min(accumulate((char in "([") - (char in ")]") for char in f" {match[2]}")) < 0:  # as in (x, y) = (1, 2)
        return None
    items = _parts(match[2], has_thousands=", " in match[2])
    return ((match[1] + match[3]).replace("\\", ""), items) if len(items) > 1 else None


def _same_collection(truth: str, candidate: str) -> bool:
    """Compares item by item, since math-verify reads a list as a set and so loses repeats."""
    (brackets, ours), (given_brackets, theirs) = (_opened(text) or ("", _parts(text)) for text in (truth, candidate))
    if len(ours) == 1 and read_quantity(truth).number is not None:  # "0.5 or 1/2" says one thing twice
        return " or " in candidate and len(theirs) > 1 and all(equal(truth, each) for each in theirs)
    if len(theirs) == 1:  # 120,240 is two numbers where two are asked for
        theirs = _parts(candidate, has_thousands=len(ours) == 1)
    if _STANDS_FOR_SEVERAL.search(truth + candidate) and len(ours) != len(theirs):
        return same_formula(truth, candidate)
    if _RELATION.search(truth + " " + candidate):
        if len(ours) != len(theirs) or brackets != given_brackets:
            return same_formula(truth, candidate)
        if bool(re.search(r"\bor\b", truth)) != bool(re.search(r"\bor\b", candidate)):
            return False
    if len(theirs) == 1 and "=" in candidate:  # as in (x, y) = (1, 2)
        return equal(truth.rpartition("=")[2].strip(), candidate.rpartition("=")[2].strip())
    if len(ours) == 1 and "=" in truth:
        return equal(truth.rpartition("=")[2].strip(), candidate)
    if len(ours) != len(theirs) or (brackets and given_brackets and brackets != given_brackets):
        return False
    if brackets in ("(]", "[)", "[]") and not given_brackets:
        return False
    names, given_names = ({item.partition("=")[0].strip() for item in items if "=" in item} for items in (ours, theirs))
    if {brackets, given_brackets} - {"", "{}"} or (len(names) > 1 and not given_names):
        if len(given_names) > 1:
            theirs.sort(key=lambda item: item.partition("=")[0])
        return all(map(equal, ours, theirs))
    for item in ours:
        match = item if item in theirs else next((given for given in theirs if equal(item, given)), None)
        if match is None:
            return False
        theirs.remove(match)
    return True


def _same_statement(truth: str, candidate: str) -> bool:
    """Compares two values, of which either may be written as an equation."""
    *left, value = (side.strip() for side in re.split(r"=|\\approx", candidate))
    if "=" in truth:
        name, _, true_value = (side.strip() for side in truth.rpartition("="))
        if not _is_name(name) or (left and left[0] != name):
            return same_formula(truth, candidate)
        return _same_quantity(true_value, value)
    if left and not _is_name(left[0]) and not _is_name(left[-1]) and not (len(left) > 1 and _is_name(left[-2])):
        return False
    is_rounded = "\\approx" in candidate and "." in value and left[-1] and not re.fullmatch(DECIMAL, left[-1])
    return _same_quantity(truth, value) or bool(is_rounded and _same_quantity(truth, left[-1]))


def _is_name(side: str) -> bool:
    """Tells whether the left side of an equation names or computes its right side, as f(2), m + n and 3 + 4 do.

    x^2 + 3x + 2 and 2x do not: such an equation is still to be solved.
    """
    side = re.sub(r"_(?:\{[^{}]*\}|\w)|(?<=[a-zA-Z'])\([^()]*\)|\\frac\{d\w?\}\{d\w\}|(?<=\d) [a-zA-Z]\b", "", side)
    variables = _VARIABLE.findall(side)
    if not variables or WORD.search(side) or not re.search(r"[-+*/^\d]|\\frac|\\sqrt", side):
        return True
    return len(set(variables)) > 1 and not {*"xyz"} & {*variables} and not re.search(r"[-+] ?\d+ ?(?:[-+]|$)", side)


def _same_quantity(truth: str, candidate: str) -> bool:
    ours, theirs = (
        read_quantity(truth, candidate if read_number(candidate) is None else ""),
        read_quantity(candidate, truth),
    )
    if ":" in truth + candidate and (verdict := _same_time(ours, theirs)) is not None:
        return verdict
    if not ours.unit.agrees_with(theirs.unit):
        return False
    is_share = "frac" in ours.latex and not ours.unit.above and ours.number is not None and 0 < abs(ours.number) < 1
    if _same_value(ours, theirs) and not (is_share and theirs.is_percentage):
        return True
    if ours.is_percentage and not theirs.unit.above:
        return _same_value(_as_share(ours), theirs)
    return theirs.is_percentage and not ours.unit.above and _same_value(ours, _as_share(theirs))


def _as_share(percentage: Quantity) -> Quantity:
    number = None if percentage.number is None else percentage.number / 100
    return percentage._replace(latex=rf"\frac{{{percentage.latex}}}{{100}}", number=number)


def _same_time(ours: Quantity, theirs: Quantity) -> bool | None:
    """Compares times of day, which math-verify would read as ratios. None if they are ratios."""
    times = [_time(ours), _time(theirs)]
    if times[0] and times[1]:
        (hour, minute, is_exact), (given_hour, given_minute, is_given_exact) = times[0], times[1]
        period = 24 if is_exact == is_given_exact else 12
        return minute == given_minute and (hour - given_hour) % period == 0
    clock = _CLOCK.fullmatch(ours.latex)
    return False if clock and math.gcd(int(clock[1]), int(clock[2])) > 1 and ":" not in theirs.latex else None


def _time(quantity: Quantity) -> tuple[int, int, bool] | None:
    """Returns the hour, the minute, and whether the half of the day is known."""
    half = quantity.unit.above & {"am", "pm"}
    if not (clock := _CLOCK.fullmatch(quantity.latex) or (half and _CLOCK.fullmatch(f"{quantity.latex}:00"))):
        return None
    hour = int(clock[1]) % 12 + 12 * ("pm" in half) if half else int(clock[1])
    return hour, int(clock[2]), bool(half) or hour > 12


def _same_value(ours: Quantity, theirs: Quantity) -> bool:
    truth, candidate = ours.latex, theirs.latex
    if truth == candidate:
        return True
    if ours.number is not None:
        # Repeating the sum that was asked for does not answer it. A fraction may stand for a decimal.
        is_quotient = ours.number.denominator == 1 and re.fullmatch(r"-?\d+ ?/ ?\d+", candidate) and "/" not in truth
        if theirs.number is not None:
            is_same = ours.number == theirs.number or _rounds_to(ours, theirs) or _rounds_to(theirs, ours)
            return is_same and not is_quotient
        is_sum = _ARITHMETIC.fullmatch(candidate) and not re.fullmatch(rf"\(-?{DECIMAL}\)", candidate)
        if not re.search(r"\d", candidate) or is_sum or WORD.search(candidate):
            return False
    for feature in (_base, _date):
        if None not in (found := {feature(truth), feature(candidate)}) and len(found) > 1:
            return False
    if is_words(candidate):
        return _letters(truth) == _letters(candidate)
    return same_formula(_as_formula(ours), _as_formula(theirs))


def _rounds_to(fraction: Quantity, decimal: Quantity) -> bool:
    """Tells whether a decimal gives a fraction to its last digit, with at least 6 places and 5 significant digits."""
    digits = re.fullmatch(r"-?\d*\.(\d{6,})", decimal.latex)
    if not digits or fraction.number is None or decimal.number is None or not re.search("/|frac", fraction.latex):
        return False
    last_digit = Fraction(1, 10 ** min(len(digits[1]), 14))  # a float's further digits are noise
    return abs(fraction.number - decimal.number) < last_digit <= abs(decimal.number) / 10**4


def _as_formula(quantity: Quantity) -> str:
    """Writes a number that is not a plain decimal as an exact fraction,
    since math-verify misreads 3 1/2 and rounds 1e-9."""
    if quantity.number is None or re.fullmatch(r"-?\d*\.?\d+", quantity.latex):
        return quantity.latex
    if re.fullmatch(rf"-?{DECIMAL}", quantity.latex):
        return quantity.latex.replace(",", "")
    return rf"\frac{{{quantity.number.numerator}}}{{{quantity.number.denominator}}}"


def _base(text: str) -> str | None:
    return match[1] if (match := _BASE.fullmatch(text)) else None


def _date(text: str) -> tuple[int, ...] | None:
    """Returns the numbers of a date, a range or a duration, which math-verify would subtract or divide."""
    is_date = re.fullmatch(r"\d+(-\d+)+|\d+/\d+/\d+|\d+:\d\d:\d\d", text)
    return tuple(map(int, re.split("[-/:]", text))) if is_date else None
