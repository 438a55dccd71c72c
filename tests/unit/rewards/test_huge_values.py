"""Values that are too large to work out get a score all the same, with no worker's timeout around the grader."""

import pytest

from rayrl.rewards import math_answer
from rayrl.rewards.answers import ground_truth_problem
from rayrl.rewards.grading.formulas import same_formula

HUGE = [
    "1" * 250 + "!",
    "1" * 400 + "!",
    "(10^9)!",
    "((9!)!)!",
    "9!!!",
    "9^{9^{9^{9}}}",
    "(((9^{99})^{99})^{99})^{99}",
    "2^{-10^{400}}",
    "e^{e^{e^{e^{e^{9}}}}}",
    r"\cosh(\sinh(\exp(99)))",
    "(x + 1)^{10^{9}}",
    "2^{n + 10^{12}}",
    "3 + 1E999999999",
    r"\binom{10^{12}}{10^{9}}",
    r"\binom{1000000000}{500000000}",
    r"\Gamma(1000000000)",
    r"\gcd(9^{9^{9^{9}}}, 6)",
    r"\binom{1000000007}{\pi}",
    r"\cdot ".join(["20000!"] * 10),
    r"\sqrt[\frac{9}{1000000007}]{2024} + 2",
    r"(0, 9^{9^{9^{9}}}] \cup [-2, -1]",
    r"\begin{pmatrix} 9^{9^{9^{9}}} \\ 1 \end{pmatrix}",
    "y < 9^{9^{9^{9}}}",
]


def score(answer, truth):
    return math_answer(rf"\boxed{{{answer}}}", truth)


@pytest.mark.parametrize("huge", HUGE, ids=lambda text: text[-30:])
def test_a_huge_value_equals_itself_and_no_small_one(huge):
    assert ground_truth_problem(huge) is None and score(huge, huge) == 1
    for small in ("7", "0.5", "2x"):
        assert score(small, huge) == score(huge, small) == 0


def test_a_series_is_worked_out_unless_it_is_huge():
    assert same_formula(r"\sum_{n=1}^{1000000} n", "500000500000") and same_formula(r"\prod_{n=1}^{5} n", "120")
    assert not same_formula(r"\prod_{n=1}^{1000000000} n", "0.5")
    assert not same_formula(r"\sum_{n=1}^{99} n^{n^{n}}", "0.5")


def test_a_ground_truth_that_is_read_as_a_factorial_by_accident():
    assert math_answer("7", "$1" * 250 + "\n!") == 0


@pytest.mark.parametrize(
    ("answer", "truth", "expected"),
    [
        ("1 + 2^{2^{100}}", "2^{2^{100}} + 1", 1),
        ("10^{10000000000}", "10^{10^{10}}", 1),
        (r"\frac{1}{2} (10^9)!", r"\frac{1000000000!}{2}", 1),
        ("2^{2^{100}} + 2", "2^{2^{100}} + 1", 0),
        ("2^{2^{161}}", "2^{2^{100}}", 0),
        ("2^{10^{30} + 1}", "2^{10^{30}}", 0),
        ("2^{-10^{30}}", "0", 0),
        ("y = 3^{3^{99}}", "x = 3^{3^{98}}", 0),
        # These are worked out.
        (r"2024 \cdot 2023!", "2024!", 1),
        ("4^{50000}", "2^{100000}", 1),
        ("(-1)^{10^{9}}", "1", 1),
        ("4^{2^{n}}", "2^{2^{n + 1}}", 1),
        (r"\binom{1000000}{2}", "499999500000", 1),
    ],
)
def test_huge_values_are_compared_by_how_they_are_written(answer, truth, expected):
    assert score(answer, truth) == expected
