"""Rewrites the many ways to typeset an answer into one, without changing what it says."""

import re
import unicodedata
from collections.abc import Callable

DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
MATH_SPAN = re.compile(r"\\\(((?:[^\\]|\\[^()])+)\\\)")  # the only delimiters that `plain` leaves
_OTHER_DELIMITERS = (
    r"\$\$([^$]+)\$\$|(?<!\\)\$(?![\s<])([^$\n]+)(?<![\s\\=])\$(?!\d)|(?<![\\\d])\$ ([^$\n]+) \$(?! ?\d)"
    r"|(?<!\\)\\\[((?:[^\\]|\\[^\[\]])+)\\\]"
)
FUNCTIONS = r"(?:arc)?(?:sin|cos|tan|cot)h?|csc|log|ln|exp|sqrt|pi"
# A word of prose, as opposed to a LaTeX command, a function or a short product such as ab.
WORD = re.compile(
    rf"(?<![\\{{a-zA-Z])(?!(?:{FUNCTIONS})\b)(?:[a-zA-Z]{{3,}}|(?:i[fnst]|o[fnr]|a[st]|[st]o|[bhw]e)\b)|[\u4e00-\u9fff]"
)
GREEK = dict(
    zip(
        "αβγδθλμξπρστφψω",
        re.findall(r"\w+", "alpha beta gamma delta theta lambda mu xi pi rho sigma tau phi psi omega"),
        strict=True,
    )
)

_COMMANDS = {
    **{"×": "times", "·": "cdot", "⋅": "cdot", "÷": "div", "±": "pm", "∓": "mp", "∞": "infty", "∪": "cup", "∈": "in"},
    **{"≤": "le", "≥": "ge", "≠": "neq", "≈": "approx", "∅": "emptyset"},
    **GREEK,
    **{letter.upper(): name.title() for letter, name in GREEK.items()},
}
_CHARACTERS = str.maketrans(
    {
        **{chr(code): chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)},  # full-width forms
        **dict.fromkeys("\u2010\u2011\u2012\u2013\u2212\ufe63", "-"),
        **dict.fromkeys("\t\r\u00a0\u2009\u202f\u3000~", " "),
        **{character: f"\\{command} " for character, command in _COMMANDS.items()},
        **{"’": "'", "′": "'", "″": "''", "⁄": "/", "、": ",", "。": ". "},
        **dict.fromkeys("`\u200b\ufe0f✅✔✓👉🎉", ""),
        **{"°": r"^\circ ", "℃": r"^\circ C", "℉": r"^\circ F", "µ": r"\mu "},
    }
)
_TEXT_COMMAND = r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:bf|it|rm|sf)|mbox|boldsymbol|bm|emph|underline)"
_NESTED = r"(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*"  # text with braces up to two deep
_LAYOUT = (
    r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|rm|bf|[lL]arge)(?![a-zA-Z])"
    r"|\\(?:begin|end)\{align(?:ed|\*)?\}|&(?= ?=)|(?<=\\\\)\[\d+(?:pt|mm|e[mx])\]"
)
_OPERATOR_WORDS = {"plus": "+", "minus": "-", "times": r"\times", "divided by": "/", "over": "/"}


def _compatible(characters: str) -> str:
    return unicodedata.normalize("NFKC", characters).replace("−", "-")


def _repeating_decimal(match: re.Match[str]) -> str:
    whole, fixed, repeated = match.groups()
    numerator = int(whole + fixed + repeated) - int(f"0{whole}{fixed}")
    return rf"\frac{{{numerator}}}{{{'9' * len(repeated)}{'0' * len(fixed)}}}"


def _delimited(span: re.Match[str]) -> str:
    formula = span[span.lastindex or 0]
    is_between_prices = re.search(r"[a-z]{3} [a-z]+ \d+$", formula)  # as in "5$ now and 18$ later"
    return span[0] if is_between_prices else "\\(" + " ".join(formula.split()) + "\\)"


_Rewrite = tuple[str, str | Callable[[re.Match[str]], str]]
_REWRITES: list[_Rewrite] = [
    (r"<<[^<>\n]{1,200}>>", ""),  # GSM8K's notes for a calculator
    (_OTHER_DELIMITERS, _delimited),
    # Markdown
    (r"(?:(?<=[\d)])|(?<=\b[a-z]))\*\*(?=[\d(]|-\d)", "^"),
    (r"\*{2,}|__", ""),
    (r"(?<![\w*)}^\\])([*_])(?![\s{])([^*_\n]{1,80})(?<!\s)\1(?![\w*{(\\])", r"\2"),
    # LaTeX that only sets colours, fonts and spaces. The inner of two fonts goes first.
    (r"\\(?:text)?color\{\w+\}(\{)?", lambda match: r"\text{" if match[1] else ""),
    *[(rf"{_TEXT_COMMAND} ?\{{({_NESTED})\}}", r" \1 ")] * 2,
    (_LAYOUT, ""),
    (r"\\(?:[dtcs]|nice)frac", r"\\frac"),
    (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
    (r"\{([,.:])\}|(,)\\! ?", r"\1\2"),
    (r"(?<!\\)\\! ?", ""),
    (r"(?<!\\)\\(?:[ ,;:]|q?quad\b)", " "),
    (r"\\([%&])", r"\1"),
    (r"\^ ?(?:\{\\circ ?\}|\\circ)|\\degree", r"^\\circ "),
    (r" {2,}", " "),
    # Symbols
    (r"[⁻⁺]?[⁰¹²³⁴-⁹]+", lambda match: f"^{{{_compatible(match[0])}}}"),
    (r"[₀-₉]+", lambda match: f"_{{{_compatible(match[0])}}}"),
    (r" ?([¼-¾⅐-⅞])", lambda match: r" \frac{{{}}}{{{}}}".format(*_compatible(match[1]).split("⁄"))),
    (r"√ ?(\d+(?:\.\d+)?|[a-z]|\([^()]*\))", r"\\sqrt{\1}"),
    (r"(?<![\\a-zA-Z])(pi\b|(?:sin|cos|tan|ln|log)(?=\())", r"\\\1"),
    (r"\\varnothing", r"\\emptyset"),
    (r"\b[iI]nfinity\b", r"\\infty"),
    (r"(?<![\d)])!=|=/=|\\not ?=|\\ne\b", r"\\neq "),
    (r"(?<!<)[=-]>|[→⇒]", r" \\implies "),
    (r">=", r"\\ge "),
    (r"<=", r"\\le "),
    (r"(?<![a-zA-Z\d])—(?=\d)|负", "-"),
    # Numbers
    (r"(?<=\d) (plus|minus|times|divided by|over) (?=\$?\d)", lambda match: f" {_OPERATOR_WORDS[match[1]]} "),
    (r"(?<=\d)x(?=\d)|(?<=[\w)%]) x (?=\$?\d)", r" \\times "),
    (r"(?<= \$) (?=\d)", ""),
    (r"\b(?:[nN]egative|[mM]inus) (?=\\?\$?(?:\d|\\frac|\\sqrt|\\pi|\\infty))", "-"),
    (r"(?<![\d.,^_/])[1-9]\d{0,2}(?: \d{3})+(?![\d/])", lambda match: match[0].replace(" ", "")),
    (r"(?<=\d) and a half\b", ".5"),
    (r"(?<=\d) and (?=\d/\d)", " "),
    (r"(?<=\d)(?:st|nd|rd|th|\^\{? ?(?:st|nd|rd|th) ?\}?)(?![a-z])", ""),
    (r"(?<!\d)(\d{0,30})\.(\d{0,30})\\(?:overline|bar)\{(\d{1,30})\}", _repeating_decimal),
    (r"\b([aApP])\.([mM])\b(?:\.(?= [a-z]))?", r"\1\2"),
    (r" {2,}", " "),
]
_COMPILED = [(re.compile(pattern), replacement) for pattern, replacement in _REWRITES]


def plain(text: str) -> str:
    """Returns the text without fonts, spacing and Markdown, and with Unicode symbols as LaTeX."""
    text = text.translate(_CHARACTERS)
    for pattern, replacement in _COMPILED:
        text = pattern.sub(replacement, text)
    return text


def bare(text: str) -> str:
    """Strips one answer of its math delimiters, quotes and full stop. A `$` that is left is a currency."""
    text = MATH_SPAN.sub(r"\1", text).replace("\\$", "$")
    text = " ".join(text.split()).strip('"“” ').rstrip(",;: ")
    if grouped := re.fullmatch(r"\{([^{},]*|\(.*\))\}|<([^<>,]*)>", text):
        text = grouped[grouped.lastindex or 0].strip()
    return text if text.endswith("..") else text.removesuffix(".").rstrip()
