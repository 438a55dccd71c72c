"""Whether two answers are the same: as numbers, or else by math-verify."""

import logging
import math
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any

# Entered while math-verify loads, which takes seconds. A reward worker replaces it with one that stops its clock.
while_loading: Callable[[], AbstractContextManager[None]] = nullcontext

MAX_FORMULA_CHARS = 1000  # a longer answer is compared only as text, or as a plain number
DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
PLAIN = re.compile(rf"[-+]?{DECIMAL}(?:[eE][-+]?\d{{1,3}})?")
ARITHMETIC = re.compile(r"(?:[-+*/×÷()\d.,\s]|\\times|\\cdot|\\div)+")

# math-verify drops units and bases and ignores letter case, and has no option to compare them.
_SPELLINGS = """
    mm/millimeter/millimetre cm/centimeter/centimetre m/meter/metre km/kilometer/kilometre in/inch/inches ft/foot/feet
    yd/yard mi/mile mg/milligram g/gram kg/kilogram lb/pound oz/ounce ton/tonne ml/milliliter/millilitre l/liter/litre
    gal/gallon s/sec/second min/minute h/hr/hour day week month yr/year cent dollar/usd euro am pm deg/degree rad/radian
    mph kph/kmh j/joule kj/kilojoule w/watt kw/kilowatt c/celsius f/fahrenheit kelvin north south east west
"""
_UNITS = {spelling: names.split("/")[0] for names in _SPELLINGS.split() for spelling in names.split("/")}
_SPEEDS: dict[tuple[str, ...], tuple[str, ...]] = {("mi", "h"): ("mph",), ("km", "h"): ("kph",)}
_SCALES = re.compile(r"\b(?:hundred|thousand|[mb]illion|trillion)")
_WITH_UNIT = re.compile(
    r"[\d}](?P<gap>(?:\s|\\[ ,;]|~)*)(?P<text>\\(?:text|mbox|mathrm)\{)?"
    r"(?P<unit>[a-zA-Z ./]+)\}?(?:\^\{?(?P<power>\d)\}?)?\}?$"
)
_BASE = re.compile(r"[0-9A-Fa-f]\}?_\{?(\d+)\}?$")
_NOT_VARIABLES = re.compile(
    r"\\(?:text\w*|mbox|mathrm|operatorname|begin|end)\{[^{}]*\}|\\[a-zA-Z]+|[a-zA-Z]{4,}|([a-zA-Z])"
)


def as_decimal(text: str) -> Decimal | None:
    return Decimal(text.replace(",", "")) if PLAIN.fullmatch(text) else None


def equal(gold: str, candidate: str) -> bool:
    if gold == candidate:
        return bool(gold)
    if (value := as_decimal(gold)) is not None:
        if re.search(r"\d.{0,20}(?:\bor\b|或).{0,20}\d", candidate):
            return False
        if candidate.count("=") == 1:
            candidate = candidate.partition("=")[2].strip()
        if (given := as_decimal(candidate)) is not None:
            return given == value
        # Repeating the sum that was asked for does not answer it. A fraction may stand for a decimal.
        is_fraction = value != value.to_integral_value() and re.fullmatch(r"-?\d+ ?/ ?\d+", candidate)
        if not re.search(r"\d", candidate) or (ARITHMETIC.fullmatch(candidate) and not is_fraction):
            return False
    if max(len(gold), len(candidate)) > MAX_FORMULA_CHARS or _SCALES.findall(gold) != _SCALES.findall(candidate):
        return False
    for feature in (_word, _numbers, _base):
        if None not in (found := {feature(gold), feature(candidate)}) and len(found) > 1:
            return False
    if (
        (ours := _unit(gold))
        and (theirs := _unit(candidate))
        and any(a != b for a, b in zip(ours, theirs, strict=False))
    ):
        return False
    return _math_verify()(*_with_cases_apart(gold, candidate))


def _word(text: str) -> str | None:
    """A word or a name, which math-verify would read as a product of its letters."""
    match = re.fullmatch(r"\\text\{ ?([a-zA-Z]{2,})\}|([a-zA-Z]{4,}|[A-Z][a-zA-Z]{2}|[nN]o|[oO]n)", text)
    return match and (match[1] or match[2]).lower()


def _numbers(text: str) -> tuple[int, ...] | None:
    """Those of a date or a range, which it would read as a subtraction."""
    return tuple(map(int, re.split("[-/]", text))) if re.fullmatch(r"\d+(-\d+)+|\d+/\d+/\d+", text) else None


def _unit(text: str) -> list[str]:
    """The known units that an answer ends in, the last with its power."""
    text = re.sub(r"\^\{?\\circ\}?(?=\s*$)", " deg", text)
    if not (match := _WITH_UNIT.search(re.sub(r"\^\{?\\circ\}?", " ", text))) or _ends_in_variable(text):
        return []
    words = re.split(r"[ /]+", match["unit"].lower().replace(".", ""))
    units = tuple(unit for word in words if (unit := _UNITS.get(word) or _UNITS.get(word.removesuffix("s"))))
    units = units[units[:1] == ("deg",) and len(units) > 1 :]  # degrees Celsius
    power = match["power"] or (
        2 if {"square", "squared", "sq"} & {*words} else 3 if {"cubic", "cubed"} & {*words} else 1
    )
    found = list(_SPEEDS.get(units, units))
    return [*found[:-1], *(f"{unit}^{power}" for unit in found[-1:])] if power != 1 else found


def _ends_in_variable(text: str) -> bool:
    """As 4t and 2ab do, but neither 4 m nor 4cm."""
    match = _WITH_UNIT.search(text)
    if not match or match["text"] or len(name := match["unit"].strip()) > 2:
        return False
    return name.lower() not in _UNITS or (len(name) == 1 and not match["gap"])


def _base(text: str) -> str | None:
    match = _BASE.search(text)
    return match[1] if match and re.match(r"(?:\\text\{)?[0-9A-F]*\d", text) else None


def _with_cases_apart(gold: str, candidate: str) -> tuple[str, str]:
    """Where R and r both occur in formulas, R gets a name of its own. A bare letter is a choice, in either case."""
    letters = {letter for text in (gold, candidate) for letter in _NOT_VARIABLES.findall(text)}
    clashes = {letter for letter in letters if letter.isupper() and letter.lower() in letters}
    if not clashes or not re.search(r"[-+*/^=\d]|\\frac|\\sqrt|\\pi", gold):
        return gold, candidate

    def apart(text: str) -> str:
        return _NOT_VARIABLES.sub(lambda match: f"{match[0]}_{{upper}}" if match[1] in clashes else match[0], text)

    return apart(gold), apart(candidate)


@cache
def _math_verify() -> Callable[[str, str], bool]:
    """math-verify's comparison without its alarm, which raises off the main thread and turns a timeout into 0."""
    with while_loading():
        from math_verify import LatexExtractionConfig, parse, verify

        logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that the alarm is off

        @lru_cache(maxsize=1024)
        def read(latex: str) -> list[Any]:
            # Boxed, so that it is read whole: a search would take the 3 out of (3, \pi).
            usual = LatexExtractionConfig().normalization_config
            options = replace(usual, units=not _ends_in_variable(latex))
            targets = [LatexExtractionConfig(boxed_match_priority=0, normalization_config=options)]
            return parse(f"\\boxed{{{latex}}}", targets, extraction_mode="first_match", parsing_timeout=None)

        def same(gold: str, candidate: str) -> bool:
            # Its precisions count decimal places, so they must grow as the values shrink.
            zeros = max(map(_leading_zeros, read(gold) + read(candidate)), default=0)
            precisions = {"float_rounding": 6 + zeros, "numeric_precision": 15 + 2 * zeros}
            return verify(read(gold), read(candidate), **precisions, timeout_seconds=None)

        same(r"\frac{x}{2}", r"\sqrt{2} x")  # the parser and sympy load more of themselves on first use
    return same


def _leading_zeros(value: Any) -> int:
    """The most zeros after the decimal point among the numbers of a parsed answer, beyond the first."""
    if isinstance(value, str):
        return 0
    if not getattr(value, "is_number", False):
        parts = list(value) if getattr(value, "is_Matrix", False) else getattr(value, "args", ())
        return max(map(_leading_zeros, parts), default=0)
    try:
        _, mantissa, exponent, bits = abs(value.evalf(15, chop=False))._mpf_
    except Exception:  # not a finite number after all
        return 0
    return min(max(0, math.floor(-(exponent + bits) * math.log10(2)) - 1), 5000) if mantissa else 0
