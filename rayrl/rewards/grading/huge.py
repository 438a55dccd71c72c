"""Keeps sympy from working out values such as 9^{9^{9^9}}, which takes forever and cannot be interrupted."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import _Latex2Sympy

MAX_DIGITS = 100_000


def with_huge_parts_named(latex: str, is_real: bool) -> Any | None:
    """Parses a formula with an unknown constant for each part of over MAX_DIGITS digits. None if it has no such part.
    Parts get the same constant if they are the same operation on the same values."""
    parser = _Parser(is_real=is_real)
    try:
        parsed = parser.parse(latex)
    except Exception:  # the parser raises plain ones
        parsed = sympy.Symbol(latex)
    return parsed if parser.found_huge else None


class _Parser(_Latex2Sympy):
    """math-verify's parser, which itself works out binomials, the ends of intervals and more.
    So each part is measured as soon as it is read."""

    found_huge = False

    def convert_exp(self, node: Any) -> Any:
        return self._bounded(super().convert_exp(node))

    def convert_postfix(self, node: Any) -> Any:
        return self._bounded(super().convert_postfix(node))

    def convert_mp(self, node: Any) -> Any:
        return self._bounded(super().convert_mp(node))

    def convert_binom(self, node: Any) -> Any:
        return self._bounded(sympy.binomial(*map(self.convert_expr, (node.upper, node.lower)), evaluate=False))

    def convert_func(self, node: Any) -> Any:
        if (name := node.func_normal_single_arg()) and name.start.text.lower() == r"\gamma":
            argument = self.convert_func_arg(node.func_single_arg() or node.func_single_arg_noparens())
            if _digits(sympy.gamma(argument, evaluate=False)) > MAX_DIGITS:
                return self._named(node.getText())
        return super().convert_func(node)

    def parse_number(self, text: str) -> Any:
        exponent = text.lower().partition("e")[2]
        return self._named(text) if exponent and abs(int(exponent)) > MAX_DIGITS else super().parse_number(text)

    def _bounded(self, part: Any) -> Any:
        return self._named(_name(part)) if isinstance(part, sympy.Expr) and _digits(part) > MAX_DIGITS else part

    def _named(self, name: str) -> Any:
        self.found_huge = True
        digest = hashlib.sha256(name.encode()).hexdigest()  # sympy is slow with long names
        return sympy.Function(f"huge_{digest}")(0)  # unlike a symbol, it is never solved for


def _name(part: Any) -> str:
    """Writes a part out, with its small parts worked out. Python refuses to write a long number in decimal."""
    part = part.doit() if _digits(part) <= MAX_DIGITS else part
    if part.is_Rational:
        return f"{part.p:x}/{part.q:x}"
    return f"{type(part).__name__}({','.join(map(_name, part.args))})" if part.args else str(part)


def _digits(part: Any, largest: Mapping[Any, float] = {}) -> float:
    """Estimates the digits of a part's exact value, above or below the fraction bar.
    A variable counts as 2, unless it is an index whose `largest` value is known."""
    if not isinstance(part, sympy.Basic) or part.is_Matrix:
        return 0
    if part.is_Rational:
        return math.log10(max(abs(part.p), part.q))
    if part.is_Float:
        return abs(math.log10(2) * sum(part._mpf_[2:]))
    if part.is_Symbol or part.is_NumberSymbol:
        return math.log10(largest.get(part, 2))
    digits = [_digits(each, largest) for each in part.args]
    if max(digits, default=0) > MAX_DIGITS:
        return math.inf

    def size(each: Any) -> float:
        """Returns about the absolute value, up to what a float holds."""
        if each.is_number and (value := abs(each.evalf(5))).is_Float:
            return min(float(value), 1e300)
        return 10 ** min(_digits(each, largest), 300)

    if part.is_Pow:
        return digits[0] * size(part.exp)
    if part.is_Add:
        return max(digits) + math.log10(len(digits))
    if isinstance(part, sympy.exp | sympy.sinh | sympy.cosh):
        return size(part.args[0]) * math.log10(math.e)
    if isinstance(part, sympy.factorial | sympy.gamma):
        return size(part.args[0]) * digits[0]
    if isinstance(part, sympy.binomial):
        top, bottom = part.args
        if top.is_integer and bottom.is_integer:
            return min(size(bottom), size(top - bottom)) * digits[0]
        return (size(bottom) if bottom.is_integer else size(top) + size(bottom)) * max(digits)  # by way of factorials
    if isinstance(part, sympy.Sum | sympy.Product):
        ends = {index: max(2, *map(size, ends)) for index, *ends in part.limits}
        has_closed_form = isinstance(part, sympy.Sum) and part.function.is_polynomial(*ends)
        return _digits(part.function, {**largest, **ends}) * (2 if has_closed_form else math.prod(ends.values()))
    return sum(digits)
