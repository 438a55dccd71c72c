import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayrl.rewards import equality, math_answer

RIGHT_NUMBERS = [
    ("#### 42\nI hope that helps with all 3 parts.", "42"),
    ("#### 42 and then more text", "42"),
    ("#### 42. Next come 7 more.", 42),
    ("Final Answer: **73**", "73"),
    ("**Final Answer:** 73\nChecked 2 times.", "73"),
    ("#### Step 1: add\n#### 2. Check it\n3 + 4 = 7", "7"),
    ("#### Final Answer:\n\n$$\n7\n$$", "7"),
    ("1,000", "1000"),
    ("1000", "1,000"),
    (r"\boxed{10,\!080}", "10080"),
    (r"\boxed{\$1{,}200.50}", 1200.5),
    ("so 9 * 2 = 18\nA: 18", "Add 9 and 9.\n#### 18"),
    ("final_answer: -3", -3),
    ("答案：12，共3步", "12"),
    ("结果是-12。", "-12"),
    ("Answer: 42 apples in 3 boxes", "42"),
    ("Answer: The sum of 16 and 9 is 25.", "25"),
    ("Answer: Let me think.\nAnswer: 25", "25"),
    ("Answer: 16 + 9 = 25", "25"),
    ("16 + 9 = 25.", "25"),
    ("$16 + 9 = 25$", "25"),
    ("It costs $5 now and $18.00 later.", "18"),
    ("The loss is -$5.", "-5"),
    ("The answer is 7.", "007"),
    ("0.00001", 1e-5),
    ("<answer>12</answer>", 12.0),
    (r"<think>\boxed{3}?</think> \boxed{4}", "4"),
    (r"I put it in \boxed{}: \boxed{4}, yes \boxed{4.0}", "4"),
    ("5", ["4", "5"]),
]
WRONG_NUMBERS = [
    ("", "0"),
    ("I do not know.", "0"),
    ("-5", "5"),
    ("40-26", "-26"),
    ("1/3", "3"),
    ("1,000", "0"),
    ("18.5", "18"),
    ("123456789012345678901", "123456789012345678902"),
    ("0.0000001", "0.0000002"),
    (r"\boxed{41}, from 42", "42"),
    ("#### 41\n42", "42"),
    ("Answer: 16 + 9", "25"),
    (r"\boxed{5 \times 5}", "25"),
    ("What is 48/2?", "24"),
]
LISTS = [
    r"\boxed{41} or \boxed{42}",
    r"\boxed{42} \boxed{41}",
    r"\boxed{41, 42}",
    r"\boxed{42 \text{ or 41}}",
    "Answer: 42 or 41",
    "Answer: 41, 42",
    "Answer: 42 apples, or maybe 41",
    "Answer: 41\nAnswer: 42",
    "#### 42 41",
    "It is 41 or 42.",
    "It is $41$ or $42$.",
    "40, 41, 42",
    "40 41 42",
]


@pytest.mark.parametrize(
    ("completion", "gold", "expected"),
    [(*case, 1) for case in RIGHT_NUMBERS] + [(*case, 0) for case in WRONG_NUMBERS] + [(c, "42", 0) for c in LISTS],
)
def test_plain_numbers_are_judged_without_math_verify(completion, gold, expected, monkeypatch):
    monkeypatch.setattr(equality, "_math_verify", None)
    assert math_answer(completion=completion, answer=gold) == expected


@pytest.mark.parametrize(
    ("completion", "gold", "expected"),
    [
        (r"\boxed{\frac{1}{3}}", r"\frac{1}{3}", 1),
        (r"\boxed{\dfrac{2}{6}}", r"\frac{1}{3}", 1),
        ("It is 1/2.", "0.5", 1),
        ("It is 0.5.", r"$\frac12$", 1),
        (r"So we get $\frac{\sqrt{2}}{2}$.", r"\frac{1}{\sqrt{2}}", 1),
        ("Answer: The sum is 1 + x.", "x+1", 1),
        (r"\boxed{(3, \pi/2)}", r"\left( 3, \frac{\pi}{2} \right)", 1),
        (r"\boxed{1} and \boxed{-2}", "-2, 1", 1),
        (r"\boxed{90^\circ}", "90", 1),
        (r"\boxed{18 \text{ dollars}}", "18", 1),
        (r"\boxed{Evelyn}", r"\text{Evelyn}", 1),
        (r"\boxed{\{1, 2\}}", r"Thus $\boxed{\{2, 1\}}$.", 1),
        (r"\boxed{3}", r"\left( 3, \frac{\pi}{2} \right)", 0),
        (r"\boxed{3\sqrt{2}}", "3", 0),
        (r"It is \frac{1}{3}", "3", 0),
        ("It is 2^3", "3", 0),
        (r"\boxed{\frac12} or \boxed{\frac13}", r"\frac13", 0),
        (r"\boxed{\frac12 \text{ or } \frac13}", r"\frac13", 0),
        (r"\boxed{x = 1, x = 2}", "2", 0),
        (r"\boxed{1} \boxed{2}", "12", 0),
    ],
)
def test_formulas_off_the_main_thread(completion, gold, expected):
    with ThreadPoolExecutor(1) as threads:
        assert threads.submit(math_answer, completion, gold).result() == expected


@given(st.integers(), st.integers(-2, 2), st.sampled_from(["{}", "#### {:,}", r"\boxed{{{}}}", "3 + 4 is {:,}."]))
def test_an_integer_matches_itself_alone(gold, error, form):
    assert math_answer(form.format(gold + error), gold) == (error == 0)


@given(st.lists(st.sampled_from([*"{}$-.,/ \n=*²٣7", "####", "Answer:", r"\boxed{", " is ", " or ", "e9"])))
def test_any_text_gets_a_score(pieces):
    assert math_answer("".join(pieces), "12") == 0


def test_a_number_longer_than_python_converts():
    assert math_answer("1" * (sys.int_info.default_max_str_digits + 1), 1) == 0


def test_a_missing_gold_is_not_a_wrong_answer():
    with pytest.raises(ValueError, match="gold answer"):
        math_answer("None", None)


def test_agrees_with_the_labels_of_gsm8k(public_data):
    rows = map(json.loads, (public_data / "gsm8k_model_outputs.jsonl").read_text().splitlines())
    agreed = [
        math_answer(output["solution"], row["ground_truth"]) == output["is_correct"]
        for row in rows
        for output in row.values()
        if isinstance(output, dict)
    ]
    assert len(agreed) == 2640
    assert sum(agreed) >= 0.998 * 2640


def test_scores_every_gold_of_math500(public_data):
    golds = [row["final_answer"] for row in json.loads((public_data / "math500_first_half.json").read_text())]
    assert len(golds) == 250
    assert [gold for gold in golds if not math_answer(f"So it is $\\boxed{{{gold}}}$.", gold)] == []


@pytest.mark.parametrize(
    ("completion", "gold", "expected"),
    [
        (r"<think>3?</think> <answer>(3, \frac{\pi}{2})</answer>", r"\left( 3, \frac{\pi}{2} \right)", 1),
        ("<answer>\n  x + 1\n</answer> That took 3 steps.", "1 + x", 1),
        ("<answer>First 3.\nThen we get 7.</answer>", "7", 1),
        (r"<answer>The answer is $\frac12$.</answer>", "0.5", 1),
        ("I reply in <answer></answer> tags: <answer>7</answer>", "<answer>7</answer>", 1),
        ("<answer>**42**</answer>", "42", 1),
        ("<answer>The value of $x$ is $5$</answer>", "5", 1),
        ("<answer>In 3 days she earns 42 dollars.</answer>", "42", 1),
        ("<answer>5√2</answer>", r"5\sqrt2", 1),
        ("It goes in <answer>...</answer>. <answer>42</answer>", "42", 1),
        (r"Use <answer> and </answer> tags. So \boxed{x}", "x", 1),
        ("<answer>In 3 days she earns 42 dollars.</answer>", "3", 0),
        ("<answer>5π square units</answer>", "5", 0),
        (r"\boxed{7} <answer>8</answer>", "7", 0),
        ("<answer>7</answer><answer>8</answer>", "8", 0),
        ("<answer>7 or 8</answer>", "7", 0),
        (r"<think>It may be \boxed{12}, but", "12", 0),
        ("<think>a</think> 12 <think>or is it", "12", 0),
    ],
)
def test_tags(completion, gold, expected):
    assert math_answer(completion, gold) == expected


DIFFERENT = [
    (r"\frac{1}{2^{99}}", r"\frac{1}{2^{100}}"),
    (r"2^{-1009}", r"2^{-1010}"),
    (r"\frac{1}{2004!}", r"\frac{1}{2006!}"),
    (r"\frac{3}{10^{8}}", "0.00000004"),
    (r"(1, 10^{-9})", "(1, 0.000000002)"),
    (r"\frac{x}{7^{30}}", r"\frac{x}{7^{31}}"),
    (r"12\text{ feet}", "12 inches"),
    (r"3\text{ cm}^2", r"3\text{ cm}^3"),
    (r"7\text{ a.m.}", r"7\text{ p.m.}"),
    ("5", r"5\text{ million}"),
    ("42_{7}", "42_8"),
    ("a - A", "A - a"),
    ("2R", "2r"),
    ("3", "3m"),
    ("2", "2ab"),
    ("6s", "6h"),
    ("listen", "silent"),
    ("2024-01-05", "2024-02-04"),
    (r"25^\circ\text{C}", r"25^\circ\text{F}"),
    (r"30^\circ", r"30 \text{ radians}"),
    (r"11,\! 111,\! 100", "100, 11, 111"),
]
SAME = [
    (r"\frac{1}{2^{99}}", "2^{-99}"),
    (r"\frac{1}{3}", "0.333333"),
    (r"\frac{1}{5000000}", r"2 \times 10^{-7}"),
    (r"12\text{ feet}", "12 ft"),
    (r"3\text{ cm}^2", r"3\text{ square centimeters}"),
    ("3", "3 m"),
    ("3", "3cm"),
    (r"11,\! 111,\! 100", "11111100"),
    (r"5\text{ hours}", r"5\text{ hours a day}"),
    (r"5\text{ m/s}^2", r"5 \text{ meters per second squared}"),
    (r"30^\circ", r"30 \text{ degrees}"),
    ("xy", "yx"),
    ("42_{7}", "42_7"),
    ("a - A", "-A + a"),
    (r"\text{(B)}", "b"),
    ("4t", r"t \cdot 4"),
]


@pytest.mark.parametrize(("gold", "given"), DIFFERENT + SAME)
def test_values_units_bases_cases_and_variables(gold, given):
    assert math_answer(rf"\boxed{{{given}}}", gold) == ((gold, given) in SAME)


def test_every_gold_of_math500_in_tags(public_data):
    golds = [row["final_answer"] for row in json.loads((public_data / "math500_first_half.json").read_text())]
    assert [gold for gold in golds if not math_answer(f"<think>1</think><answer>{gold}</answer>", gold)] == []
