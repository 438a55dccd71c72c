"""Reads a number exactly, and the unit that follows a value. math-verify rounds the first and drops the second."""

import re
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from .notation import DECIMAL, FUNCTIONS

_PARTS = "halve third fourth fifth sixth seventh eighth ninth tenth"
_SCALES: dict[str, int | Fraction] = {
    **{"dozen": 12, "hundred": 10**2, "thousand": 10**3, "lakh": 10**5, "million": 10**6, "crore": 10**7},
    **{"billion": 10**9, "trillion": 10**12, "quadrillion": 10**15, "bn": 10**9, "mn": 10**6, "grand": 10**3},
    **{"百": 10**2, "千": 10**3, "万": 10**4, "亿": 10**8},
    **{"hundredth": Fraction(1, 100), "thousandth": Fraction(1, 1000)},
    **{name: Fraction(1, parts) for parts, name in enumerate(_PARTS.split(), 2)},
}
_SCALE_LETTERS = {"k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9}
_SCALE = re.compile(rf" ?({'|'.join(_SCALES)})s?(?![a-z-]| grade| place)", re.IGNORECASE)
_FRACTION = r"(?P<top>-?\d{1,300}) ?/ ?(?P<bottom>\d{1,300})"
_NUMBER = re.compile(
    rf"(?P<sign>[-+]?) ?(?:(?:(?P<whole>\d{{1,300}}) )?{_FRACTION}"
    rf"|(?P<digits>{DECIMAL})\.?"
    r"(?:(?:[eE]| ?(?:\\times|\\cdot|\*) ?10 ?\^ ?[{(]?)(?P<exponent>[-+]?\d{1,3})[})]?)?)"
)
_LATEX_FRACTION = re.compile(r"\\frac ?(?:\{(-?\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))")

# Only spellings of the same unit are listed: any other word is a unit of its own.
_MEASURES = """
    mm/millimeter cm/centimeter dm/decimeter m/meter km/kilometer nm/nanometer in/inch ft/foot/feet yd/yard mi/mile
    mg/milligram g/gram kg/kilogram lb/lbs/pound oz/ounce ton/tonne mL/ml/milliliter L/l/liter gal/gallon ha/hectare
    ms/millisecond s/sec/second min/minute h/hr/hrs/hour deg/degree rad/radian C/celsius F/fahrenheit K/kelvin
    J/joule kJ/kilojoule W/watt kW/kilowatt MW/megawatt N/newton V/volt A/amp/ampere Pa/pascal Hz/hertz mol/mole
    cal/calorie B/byte kB/KB/kilobyte MB/megabyte GB/gigabyte TB/terabyte
"""
_OTHERS = "day week month yr/year dollar/usd/buck cent euro/eur yuan/元 rupee percent/pct/percentage am/AM pm/PM"
_UNITS = {name: names.split("/")[0] for names in (_MEASURES + _OTHERS).split() for name in names.split("/")}
_IS_MEASURE = {names.split("/")[0] for names in _MEASURES.split()}
_POWERS = {"square": 2, "sq": 2, "squared": 2, "cubic": 3, "cu": 3, "cubed": 3}
_CURRENCIES = {"$": "dollar", "€": "euro", "£": "pound", "¥": "yuan", "₹": "rupee"}
_SYMBOLS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\^\\circ ?([CF])$", r" \1"),
        (r"\^\\circ(?=[a-zA-Z ]*$)", " deg"),
        (r"%(?=[a-zA-Z ]*$)", " percent "),
        (r"¢$", " cent"),
        (r"(?<=\d)''$", " inch"),
        (r"(?<=\d)'$", " ft"),
        (r"(?<=\d) ?\\Omega$", " ohm"),
        (r"(?<=\d) ?\\mu (?=[a-zA-Z]$)", " micro"),
        (r"(?<=\b[a-z]{2})\.(?= [a-z])", ""),
        (r"mph$", "mi/h"),
        (r"(?:kph|kmph|kmh)$", "km/h"),
    ]
]
_UNIT_WORD = re.compile(r"([a-zA-Z][a-zA-Z'&-]*|[\u4e00-\u9fff]+|/)(?: ?\^ ?\{?(-?\d)\}?)?")
_UNIT_START = re.compile(r"(?<=[\d})\]]) ?(?=[a-zA-Z\u4e00-\u9fff]|/ ?[a-z]{3})|(?<=\\pi) (?=[a-zA-Z])")
_CHANGES_THE_VALUE = re.compile(
    rf"(?:{FUNCTIONS}|squared|cubed|factorial|plus|minus|below zero|divided|multiplied|to the power|mod|or|not)\b",
    re.IGNORECASE,
)
_ENDS_THE_UNIT = re.compile("in|of|on|at|to|for|from|by|with|and|each|total|altogether|left|remaining|exactly|only")


class Unit(NamedTuple):
    """Names with their powers, as in cm^2, above and below the fraction bar."""

    above: frozenset[str] = frozenset()
    below: frozenset[str] = frozenset()

    @property
    def known(self) -> set[str]:
        """Returns the names above the bar that are standard units, as opposed to things that are counted."""
        return {name for name in self.above if name.partition("^")[0] in _UNITS}

    def agrees_with(self, other: "Unit") -> bool:
        """Tells whether both can label one answer.
        A unit may be left out, and so may a period, as in "5 hours a day"."""
        if self.above and other.above:
            shared = self.above & other.above or "unit" in {name.partition("^")[0] for name in self.above | other.above}
            ours, theirs = self.known, other.known
            if not shared or (ours and theirs and ours != theirs):
                return False
        if self.below and other.below:
            return self.below == other.below
        is_rate = any(name.partition("^")[0] in _IS_MEASURE for name in self.below | other.below)
        return not (is_rate and self.known & other.known & _IS_MEASURE)


class Quantity(NamedTuple):
    """An answer as its value in LaTeX, that value as a number if it is a plain one, and its unit."""

    latex: str
    number: Fraction | None
    unit: Unit

    @property
    def is_percentage(self) -> bool:
        return "percent" in self.unit.above


def read_quantity(text: str, other: str = "") -> Quantity:
    """Splits off the unit and applies scales such as "million".

    `other` is the answer that this one will be compared with. It decides what a single letter is: the m of 5m is a
    unit beside "5 meters", and else a variable.
    """
    currencies = frozenset(_unit_name(name) for symbol, name in _CURRENCIES.items() if symbol in text)
    text = re.sub(f"[{''.join(_CURRENCIES)}] ?", "", text)
    for pattern, replacement in _SYMBOLS:
        text = pattern.sub(replacement, text)
    latex, scale, unit = _split(text.strip(), other)
    number = read_number(latex)
    if scale != 1:
        latex, number = rf"({latex}) \cdot {scale}", None if number is None else number * scale
    return Quantity(latex, number, Unit(currencies or unit.above, unit.below))


def read_number(text: str) -> Fraction | None:
    """Returns the exact value of a decimal, a number in scientific notation, a fraction or a mixed number."""
    text = _LATEX_FRACTION.sub(lambda match: f" {match[1] or match[2]}/{match[3] or match[4]}", text)
    if not (match := _NUMBER.fullmatch(" ".join(text.split()))):
        return None
    if match["digits"]:
        value = Fraction(Decimal(f"{match['digits'].replace(',', '')}e{match['exponent'] or 0}"))
    elif int(match["bottom"]):
        value = int(match["whole"] or 0) + Fraction(int(match["top"]), int(match["bottom"]))
    else:
        return None
    return -value if match["sign"] == "-" else value


def _split(text: str, other: str) -> tuple[str, Fraction, Unit]:
    """Returns the value, its scale and its unit; the whole text as the value if it ends in neither."""
    for start in _UNIT_START.finditer(text):
        value, rest, scale = text[: start.start()], text[start.end() :], Fraction(1)
        while match := _SCALE.match(rest):
            scale, rest = scale * _SCALES[match[1].lower()], rest[match.end() :]
        rest = rest.replace("\\cdot", " ")  # as in J \cdot s
        words = _UNIT_WORD.findall(rest)
        if _UNIT_WORD.sub("", rest).strip() or _CHANGES_THE_VALUE.match(rest.strip()):
            continue
        letter, exponent = words[0] if words else ("", "")
        may_scale = letter in _SCALE_LETTERS and (letter == "k" or not start[0]) and not exponent
        if may_scale and re.fullmatch(rf"-?\$?{DECIMAL}(?: ?[a-z]{{3,}})*", other) and not _has_unit(other, letter):
            scale, words = scale * _SCALE_LETTERS[letter], words[1:]
        if scale != 1 or not _are_variables([word for word, _ in words], value, bool(start[0]), other):
            return value, scale, _unit(words)
    return text, Fraction(1), Unit()


def _are_variables(words: list[str], value: str, is_spaced: bool, other: str) -> bool:
    """Tells whether the letters after a value multiply it, as in 4t,
    2ab and x + 2 m, and are no unit, as in 4 m and 4cm."""
    first = words[1] if words[0] == "/" else words[0]
    if not first.isascii() or len(first) > 3 or (len(first) == 3 and (is_spaced or _unit_name(first) in _UNITS)):
        return False
    if any(len(word) > 3 for word in words) and is_spaced:
        return False
    if re.search(r"(?<![\\a-zA-Z])[a-df-zA-Z]", value):
        return True
    if _has_unit(other, first) or first in _POWERS:
        return False
    if len(first) > 1:
        return first not in _UNITS and not (is_spaced and not first.islower())
    is_variable_there = re.search(rf"(?<![\\a-zA-Z]){first}(?![a-zA-Z])", other) and not other.endswith(first)
    return first not in _UNITS or not (is_spaced or words[1:2] == ["/"] == words[-2:-1]) or bool(is_variable_there)


def _has_unit(text: str, symbol: str) -> bool:
    return symbol in _UNITS and _UNITS[symbol] in map(_unit_name, re.findall(r"(?<= )[a-zA-Z]+", text))


def _unit(words: list[tuple[str, str]]) -> Unit:
    above: list[str] = []
    below: list[str] = []
    side, next_power = above, 1
    for index, (word, exponent) in enumerate(words):
        is_inch = word == "in" and (len(words) == 1 or exponent or next_power > 1)
        if word in ("/", "per", "a", "an", "every"):
            side = below
        elif _ENDS_THE_UNIT.fullmatch(word) and not is_inch:
            break
        elif word in ("squared", "cubed") and side:
            side[-1] += f"^{_POWERS[word]}"
        elif word in _POWERS and index < len(words) - 1:
            next_power = _POWERS[word]
        else:
            power, next_power = int(exponent or next_power), 1
            name = _unit_name(word) + (f"^{abs(power)}" if abs(power) != 1 else "")
            (below if power < 0 else side).append(name)
    if {"C", "F"} & {*above}:
        above = [name for name in above if name != "deg"]
    return Unit(frozenset(above), frozenset(below))


def _unit_name(word: str) -> str:
    """Returns the one spelling of a unit. A symbol keeps its case, which tells mW from MW."""
    if word in _UNITS or (len(word) < 4 and not word[1:].islower()) or len(word) < 3:
        return _UNITS.get(word, word)
    word = re.sub(r"(?<=[sxh])es$|(?<!s)s$", "", word.lower().replace("tre", "ter").replace("ies", "y"))
    return _UNITS.get(word, word.removesuffix("e"))
