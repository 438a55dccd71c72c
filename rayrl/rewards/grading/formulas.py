"""Compares two formulas with math-verify, after renaming the symbols that it would take for one another."""

import logging
import math
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

from .notation import GREEK

# Entered while math-verify loads, which takes seconds. A reward worker replaces it with one that stops its clock.
while_loading: Callable[[], AbstractContextManager[None]] = nullcontext

_GREEK = "|".join(f"{name}|{name.title()}" for name in GREEK.values())
# Group 1 is a variable. What comes before it is matched only to be passed over.
_SYMBOL = re.compile(
    rf"\\(?:mathbb|operatorname|begin|end)\{{[^{{}}]*\}}|\\(?!(?:{_GREEK})(?![a-zA-Z]))[a-zA-Z]+|[a-zA-Z]{{4,}}"
    r"|(\\[a-zA-Z]+|[a-zA-Z])"
)
_PRIMES = re.compile(r"(?<=[a-zA-Z])(?:'+|\^\{(?:\\prime ?)+\}|\^\\prime)")


def same_formula(truth: str, candidate: str) -> bool:
    """Tells whether math-verify finds two formulas equal, where y' is not y, and R is not r."""
    truth, candidate = (_PRIMES.sub(_primes_as_index, text) for text in (truth, candidate))
    symbols = {symbol for text in (truth, candidate) for symbol in _SYMBOL.findall(text)}
    capitals = {symbol for symbol in symbols if symbol != symbol.lower() and symbol.lower() in symbols}

    def renamed(match: re.Match[str]) -> str:
        return f"{match[0].lower()}_{{upper}}" if match[1] in capitals else match[0]

    return _math_verify()(_SYMBOL.sub(renamed, truth), _SYMBOL.sub(renamed, candidate))


def _primes_as_index(primes: re.Match[str]) -> str:
    count = primes[0].count("'") + primes[0].count("prime")
    return f"_{{{'p' * count}rime}}"


@cache
def _math_verify() -> Callable[[str, str], bool]:
    """Loads math-verify's comparison without its alarm, which raises off the main thread and turns a timeout into 0."""
    with while_loading():
        from math_verify import LatexExtractionConfig, parse, verify

        logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that the alarm is off

        @lru_cache(maxsize=1024)
        def read(latex: str) -> list[Any]:
            # Boxed, so that it is read whole: a search would take the 3 out of (3, \pi).
            options = replace(LatexExtractionConfig().normalization_config, units=False)
            targets = [LatexExtractionConfig(boxed_match_priority=0, normalization_config=options)]
            return parse(f"\\boxed{{{latex}}}", targets, extraction_mode="first_match", parsing_timeout=None)

        def same(truth: str, candidate: str) -> bool:
            # Its precisions count decimal places, so they must grow as the values shrink.
            zeros = max(map(_leading_zeros, read(truth) + read(candidate)), default=0)
            precisions = {"float_rounding": 6 + zeros, "numeric_precision": 15 + 2 * zeros}
            return verify(
                read(truth), read(candidate), **precisions, allow_set_relation_comp=True, timeout_seconds=None
            )

        same(r"\frac{x}{2}", r"\sqrt{2} x")  # the parser and sympy load more of themselves on first use
    return same


def _leading_zeros(value: Any) -> int:
    """Returns the most zeros after the decimal point among the numbers of a parsed answer, beyond the first."""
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
