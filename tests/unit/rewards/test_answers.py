import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayrl.rewards import math_answer
from rayrl.rewards.answers import ground_truth_problem
from rayrl.rewards.grading import formulas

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
    ("completion", "truth", "expected"),
    [(*case, 1) for case in RIGHT_NUMBERS] + [(*case, 0) for case in WRONG_NUMBERS] + [(c, "42", 0) for c in LISTS],
)
def test_plain_numbers_are_judged_without_math_verify(completion, truth, expected, monkeypatch):
    monkeypatch.setattr(formulas, "_math_verify", None)
    assert math_answer(completion=completion, answer=truth) == expected


@pytest.mark.parametrize(
    ("completion", "truth", "expected"),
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
def test_formulas_off_the_main_thread(completion, truth, expected):
    with ThreadPoolExecutor(1) as threads:
        assert threads.submit(math_answer, completion, truth).result() == expected


@given(st.integers(), st.integers(-2, 2), st.sampled_from(["{}", "#### {:,}", r"\boxed{{{}}}", "3 + 4 is {:,}."]))
def test_an_integer_matches_itself_alone(truth, error, form):
    assert math_answer(form.format(truth + error), truth) == (error == 0)


@given(st.lists(st.sampled_from([*"{}$-.,/ \n=*²٣7", "####", "Answer:", r"\boxed{", " is ", " or ", "e9"])))
def test_any_text_gets_a_score(pieces):
    assert math_answer("".join(pieces), "12") == 0


def test_a_number_longer_than_python_converts():
    assert math_answer("1" * (sys.int_info.default_max_str_digits + 1), 1) == 0


def test_a_missing_truth_is_not_a_wrong_answer():
    with pytest.raises(ValueError, match="ground truth"):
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
    assert all(agreed)


def test_scores_every_truth_of_math500(public_data):
    truths = [row["final_answer"] for row in json.loads((public_data / "math500_first_half.json").read_text())]
    assert len(truths) == 250
    assert [truth for truth in truths if not math_answer(f"So it is $\\boxed{{{truth}}}$.", truth)] == []


@pytest.mark.parametrize(
    ("completion", "truth", "expected"),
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
def test_tags(completion, truth, expected):
    assert math_answer(completion, truth) == expected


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
    ("2", "2/abc"),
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
    ("3", r"\$3/\text{day}"),
    (r"11,\! 111,\! 100", "11111100"),
    (r"5\text{ hours}", r"5\text{ hours a day}"),
    (r"5\text{ m/s}^2", r"5 \text{ meters per second squared}"),
    (r"30^\circ", r"30 \text{ degrees}"),
    ("xy", "yx"),
    (r"\frac{\sqrt{3}}{3}", r"\mathbf{\frac{\sqrt{3}}{3}}"),
    ("42_{7}", "42_7"),
    ("a - A", "-A + a"),
    (r"\text{(B)}", "b"),
    ("4t", r"t \cdot 4"),
]


@pytest.mark.parametrize(("truth", "given"), DIFFERENT + SAME)
def test_values_units_bases_cases_and_variables(truth, given):
    assert math_answer(rf"\boxed{{{given}}}", truth) == ((truth, given) in SAME)


def test_every_truth_of_math500_in_tags(public_data):
    truths = [row["final_answer"] for row in json.loads((public_data / "math500_first_half.json").read_text())]
    assert [truth for truth in truths if not math_answer(f"<think>1</think><answer>{truth}</answer>", truth)] == []


# Each ground truth, with completions that are right and then completions that are wrong.
VERDICTS = {
    "42": (
        [
            "The answer is 42. It took 3 steps.",
            "The answer is 42, which is 6 times 7.",
            "The answer is 42 because 40 + 2 is more than 41.",
            "The answer is 42 (see step 7)",
            "The answer is 42, not 41.",
            "The answer is not 41 but 42.",
            "The answer is not 41. It is 42.",
            "The answer is 41. Wait, I dropped one. The answer is 42.",
            "If the answer is 41, the sum fails. So we get 42.",
            "The answer is the sum of 40 and 2.\nThat makes 42.",
            "The answer is 40 + 2 = 42.",
            "The answer is:\n\n**42**\n\nChecked in 2 ways.",
            "The answer is *42*!",
            "The answer is 42! That took 3 steps.",
            "The answer is forty-two.",
            "The answer is approximately 42.",
            "The answer is 42 and the remainder is 2.",
            "The answer is 42nd.",
            "Final Answer: The final answer is $42$. I hope it is correct.",
            "Answer: He has 5 bags. He buys more. The answer is 42.",
            "Answer:\n- 42",
            "Answer — 42",
            "### Final Answer\n42\n\n3 checks pass.",
            "答案是４２。共3步。",
            "She needs at least 42 boxes.",
            "That leaves 45 pens - 3 pens = 42 pens.",
            "So 6 x 7 = 42.",
            "So $m + n = 42$.",
            "So f(3) = 42.",
            "It is 42, as in step 3.",
            "It is 42 (from 6 rows).",
            "It is 42%.",
            "<answer>42",
            "<answer>42. It took 3 steps.</answer>",
            r"$\boxed 42$",
            r"\boxed{x = 40 + 2 = 42}",
            r"\boxed{2x = 84 \implies x = 42}",
            r"\boxed{\text{The answer is } 42}",
            r"\boxed{\textbf{42}}",
            r"\boxed{42\text{ apples in 3 boxes}}",
            r"\boxed{42} minutes, or 0.7 hours",
            r"It is not \boxed{41} but \boxed{42}.",
            r"\boxed{42}. It is 6 times 7.",
            r"\[ \begin{aligned} x &= 6 \cdot 7 \\ &= 42 \end{aligned} \]",
            r"[THINK]Perhaps \boxed{11}. No.[/THINK]\boxed{42}",
            r"First \boxed{6}, then \boxed{7}. Final answer: \boxed{42}",
            r"\boxed{\color{red}{42}}",
            r"\boxed{\Large \textcolor{blue}{42}}",
            r"\boxed{42 \text{ sq. ft.}}",
            r"\boxed{42 \text{ kg} \cdot \text{m/s}}",
            r"\boxed{42 \text{ T-shirts}}",
            r"\boxed{42 \text{ M\&Ms}}",
            "The answer is 42 ✅",
            "The answer is <42>.",
            "Answer - 42",
            "Answer: => 42",
            "2x = 84 → x = 42",
            "Answer: The 3 friends have 42 pens in all.",
            "Final Answer: For 3 shirts she pays $42.",
            "So she has **42 eggs** after 3 days.",
            "It weighs 40g + 2g = 42g.",
            "So $6/day * 7 days/week = $42/week.",
            "So $40 (rent) + $2 (tax) = $ 42.",
            "So 420 cards / 10 cards per page = 42 pages.",
            "So 6 cm x 7 = 42 cm.",
            "Dividing by 3 gives p = $42",
        ],
        [
            "The answer is 42 million.",
            "The answer is 42 dozen.",
            "The answer is 42k",
            "The answer is 42M",
            "The answer is 42 squared.",
            "The answer is 42 and a half.",
            "The answer is 42 hundredths.",
            "The answer is 42²",
            "The answer is 42½",
            "The answer is √42",
            "The answer is 42 pi.",
            "The answer is the square root of 42.",
            "The answer is \u201342",
            "The answer is —42",
            "The answer is - 42",
            "The answer is ±42",
            "The answer is negative 42.",
            "The answer is minus 42.",
            "The answer is not 42.",
            "The answer isn't 42.",
            "The answer cannot be 42.",
            "The answer is anything but 42.",
            "I don't think the answer is 42.",
            "42 is not the answer.",
            "The answer is 41, not 42.",
            "The answer is more than 42.",
            "The answer is at least 42.",
            "The answer is 42 or more.",
            "The answer is 42 to 45.",
            "The answer is between 41 and 42.",
            "The answer is either 42 or 43.",
            "The answer is 42 (or 43).",
            "The answer is 42, maybe 43.",
            "The answer is 42. Or maybe 43.",
            "The answer is 42. No, wait, it is 43.",
            "The answer is 42. It could also be 43.",
            "The answer is 42. No, the answer is not 42.",
            "The answer is 41. The answer is 42.",
            "The answer is 7 (see step 42)",
            "It is 7 (see step 42).",
            "It is 3 hours 42 minutes.",
            "It is 3:42.",
            "It is 50 minus 42.",
            "Answer: 42 plus 1",
            "答案是42万",
            "答案不是42",
            "x != 42",
            "x>=42",
            "So x ≠ 42.",
            "So 2x = 42.",
            "So x + y = 42.",
            r"\boxed{x != 42}",
            r"\boxed{x \leq 42}",
            r"\boxed{<42}",
            r"\boxed{42!}",
            r"\boxed{42i}",
            r"\boxed{\text{not } 42}",
            r"\boxed{42, 42}",
            r"\boxed{(42, 42)}",
            r"It is not \boxed{42}.",
            r"It is not $\boxed{42}$.",
            r"\boxed{42} or 41",
            r"41 or $\boxed{42}$",
            r"[THINK]Perhaps \boxed{42}, but",
            r"First \boxed{42}. Final answer: \boxed{7}",
            r"Final answer: \boxed{41}. Final answer: \boxed{42}",
            "The answer is 42 sixths.",
            "The answer is 42 to the power of 2.",
            "The answer is one over 42.",
            "So she has **41 eggs** after 42 days.",
            "So she has **41** or 42 eggs.",
            "It costs $42m.",
        ],
    ),
    "0": ([r"\boxed{x = 0}", r"\boxed{-0.0}"], [r"\boxed{x^2+3x+2=0}", "So x^2 + 3x + 2 = 0.", r"\boxed{10^{-30}}"]),
    "500": (["5e2", "5 hundred", r"5 \times 10^2"], [r"12\,500", r"\boxed{12\,500}", "12 500", "12\u202f500"]),
    "42000": (["42k", "It is $42K.", "42 thousand", r"\boxed{42\,000}", "4.2万", "4.2×10⁴"], ["42", "42M"]),
    "42 million": (["42,000,000", r"\boxed{42\text{ million}}"], ["42", "42 billion"]),
    "2k": ([r"\boxed{k \cdot 2}"], ["2000", "2"]),
    r"6.6\times10^{-34}": ([r"\boxed{66\times10^{-35}}", "It is 6.6 x 10^-34 J s."], [r"6.6\times10^{-35}", "0"]),
    "3.5": (["3 1/2", "It takes 3½ hours.", r"\boxed{3\frac{1}{2}}", "3 and a half"], [r"\boxed{3.5000001}", "3"]),
    "-3 1/2": ([r"\boxed{-\frac72}", "-3.5"], ["-2.5", r"\boxed{-\frac{31}{2}}"]),
    r"\frac12": (["50%", "The answer is 0.5 or 1/2."], ["It takes 3 1/2 hours.", "0.5000001", "0.5%"]),
    r"\frac13": ([r"\boxed{0.\overline{3}}", r"\boxed{\frac13 \approx 0.33}", "0.3333333333333333"], ["0.33"]),
    r"25\%": (["25", "0.25", "25 percent", r"\boxed{\frac14}"], ["0.25%", "25 cents", "2500%"]),
    r"\$5": (["5 dollars", "$5.00", "It is $5 per hour.", "5$"], ["5 cents", "5¢", "€5", "-$5"]),
    r"5\text{ GB}": (["5", "5GB", "It is 5 gigabytes in all."], ["5 MB", r"\boxed{5\text{ Gb}}", "It is 5 TB."]),
    r"5\text{ m}": (["5m", "5 metres long", r"\boxed{5\,\mathrm{m}}"], ["5 m/s", "5 m²", "It is 5 in.", "5 mm"]),
    r"5\text{ km/h}": (["5 kph", "5 kilometers per hour"], ["5 mph", "5 km/s", "5 km"]),
    r"5\text{ mol}": (["5 moles"], ["5 mmol"]),
    r"5\text{ apples}": (["5 red apples", "5"], ["5 oranges"]),
    r"2\sqrt{3}\text{ cm}": ([r"\boxed{\sqrt{12}}", "The answer is 2√3 cm."], [r"\boxed{2\sqrt{3}\text{ km}}"]),
    "4:10": (["It is 4:10 p.m.", r"\boxed{04:10}"], [r"\boxed{12:30}", r"\boxed{0.4}", "2:05", "10"]),
    r"4:00\text{ p.m.}": (["4 PM", "16:00", "4:00"], ["4:00 am", "8:00 pm"]),
    r"4:30\text{ pm}": ([r"\boxed{4{:}30\text{ pm}}"], [r"\boxed{4{:}30\text{ am}}"]),
    "0.25": ([r"\boxed{P(X > 3) = \nicefrac{1}{4}}"], [r"\boxed{P(X > 3) > 0.25}"]),
    r"\ln 2": (["The answer is ln(2)."], ["The answer is ln(3)."]),
    r"\emptyset": ([r"\boxed{\varnothing}", "∅"], ["0"]),
    r"\mathbb{R}": ([r"\boxed{(-\infty, \infty)}", r"The answer is $\mathbb{R}$."], [r"\boxed{(0, \infty)}"]),
    r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}": (
        [r"\boxed{\begin{bmatrix} 1 \\[2pt] 2 \end{bmatrix}}"],
        [r"\boxed{\begin{pmatrix} 2 \\ 1 \end{pmatrix}}"],
    ),
    "120, 240": ([r"\boxed{240,120}"], [r"\boxed{120240}", r"\boxed{(240, 120)}"]),
    "2:3": ([r"\boxed{4:6}", r"\boxed{\frac23}"], ["3:2"]),
    "1,2,2": ([r"\boxed{2, 1, 2}", r"\boxed{1} \boxed{2} \boxed{2}"], [r"\boxed{1,1,2}", r"\boxed{1,2}"]),
    "1, -2": (
        [
            "The answer is -2 and 1.",
            r"\boxed{x = 1 \text{ or } x = -2}",
            r"\boxed{\{1, -2\}}",
            "The roots are 1 and -2.",
        ],
        [r"\boxed{1, -2, -2}", r"\boxed{1}", r"\boxed{-1, 2}"],
    ),
    r"\pm 2": ([r"\boxed{2, -2}"], [r"\boxed{2}"]),
    "(1, 2)": (
        [r"\boxed{(x, y) = (1, 2)}", r"\boxed{x=1, y=2}", "It is at (1, 2)."],
        ["(2, 1)", "[1, 2]", "(1, 2, 2)"],
    ),
    "x=1, y=2": ([r"\boxed{y=2, x=1}", r"\boxed{(1, 2)}"], [r"\boxed{x=2, y=1}", r"\boxed{2, 1}"]),
    "[2, 3]": ([r"\boxed{2 \le x \le 3}", r"\boxed{x \in [2,3]}"], ["2", r"\boxed{2, 3}", "(2, 3]"]),
    "x > 5": ([r"\boxed{5 < x}", r"\boxed{(5, \infty)}"], ["x >= 5", "x < 5", "x = 5", "5", "x != 5"]),
    r"x < 1 \text{ or } x > 3": ([r"\boxed{x > 3 \text{ or } x < 1}"], [r"\boxed{x < 1 \text{ and } x > 3}"]),
    "x = 5": (["5", "The answer is x = 5.0."], ["y = 5", "x > 5", "2x = 5"]),
    "y = 2x + 1": ([r"\boxed{2x - y + 1 = 0}", r"\boxed{1 + 2x}"], [r"\boxed{y = 2x - 1}"]),
    "x + 1": (
        ["The answer is $1 + x$, where $x$ is the age.", "The answer is 1 + x. It took 3 steps."],
        ["The answer is not $x + 1$.", "The answer is $x + 1$ or $x - 1$."],
    ),
    "y'": ([r"\boxed{y^{\prime}}"], [r"\boxed{y''}", r"\boxed{y}"]),
    "f'(x) + 1": ([r"\boxed{1 + f'(x)}"], [r"\boxed{f(x) + 1}"]),
    r"2\delta": ([r"\boxed{δ \cdot 2}"], [r"\boxed{2\Delta}", "2Δ"]),
    "R": ([r"\boxed{R}"], [r"\boxed{r}"]),
    r"\infty": (["The answer is infinity.", "∞"], [r"\boxed{-\infty}"]),
    "e": ([r"\boxed{e^1}"], [r"\boxed{e^2}", r"\boxed{e + 1}"]),
    "B": (
        [
            "The answer is B.",
            "The answer is (B). A is too small.",
            "The answer is B, not C.",
            "The answer is B because (A) fails.",
            "The answer is **B**: Paris",
            "The correct option is B.",
            "A: Rome\nB: Paris\nThe answer is option B",
            "Option B is correct.",
            "So option B is correct.",
            "This corresponds to option B.",
            "故选：B",
            "B) Paris",
            "B. Paris",
            "Answer: B) Vitamin C",
            "Answer: (B) Both A and C",
            "<answer>B. Paris</answer>",
            r"\boxed{\textbf{(B)}\ 12}",
            r"\boxed{\textbf{(B) } -\frac{1}{2}}",
            r"\boxed{B. 42}",
        ],
        [
            "The answer is not B.",
            "The answer is C, not B.",
            "The answer is B or C.",
            "The answer is B. Or maybe C.",
            "Answer: B, C",
            "Answer: B) Paris C) Rome",
            "Answer: C) Vitamin B",
            "Answer: Berlin",
            "B is wrong.",
            "A) Rome\nB) Paris",
            r"\boxed{\text{(B) or (C)}}",
            r"\boxed{B + 1}",
            r"\boxed{BC}",
        ],
    ),
    "A": (["Answer: A", "The answer is A because it fits."], ["Answer: A cat sat there", "The answer is a prime."]),
    "(B) 12": (["Answer: B", r"\boxed{12}"], ["Answer: (C) 12", r"\boxed{13}"]),
    r"\text{east}": (
        ["The answer is East.", "So the way is east.", "Answer: east, because the sun rises there"],
        ["The answer is not east.", "Answer: east or west", r"\boxed{seat}"],
    ),
    "yes": (
        ["Answer: Yes, it converges.", "Answer: Yes, it is even.", r"\boxed{\text{Yes}}"],
        ["Answer: yes or no", "No."],
    ),
    "no real solutions": ([r"\boxed{\text{No real solutions}}"], [r"\boxed{\text{real solutions}}"]),
}


@pytest.mark.parametrize("truth", VERDICTS)
def test_verdicts(truth):
    right, wrong = VERDICTS[truth]
    assert ground_truth_problem(truth) is None
    misjudged = [text for text in right + wrong if math_answer(text, truth) != (text in right)]
    assert misjudged == []


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("Three rows of four make 12", 0),
        ("So $3 \\cdot 4 = 12$ and then", 0),
        (r"So we get \boxed{12", 0),
        ("<answer>12", 0),
        (r"So we get \boxed{12}. To check it once more, take 3", 1),
        ("<answer>12</answer> and so", 1),
        ("#### 12\nQuestion: what", 1),
    ],
)
def test_a_truncated_completion_needs_a_marked_answer(completion, expected):
    assert math_answer(completion, ["11.5", "12"], truncated=True) == expected
    assert math_answer(completion, "12") == 1


@pytest.mark.parametrize(
    ("truth", "cause"),
    [
        ([2, 3], "alternatives, an interval or a tuple"),
        ((1.5, 2, 2), "alternatives, an interval or a tuple"),
        ([[1, 0], [0, 1]], "is a list"),
        ({"value": 2}, "is a dict"),
        ("['2', '3']", "stored as text"),
        (None, "missing"),
        (float("nan"), "missing"),
        ([], "missing"),
        (" ", "empty"),
        ("She has 18 apples.", "prose"),
        ("Paris is the capital.", "prose"),
        ("Add both rows, then halve what remains after the tax.", "prose"),
        ("The answer is that nobody can know this without the missing table.", "prose"),
        ("因为二加二等于四，所以最后的结果就应当是四个。", "prose"),
        (["4", "It was four."], "prose"),
    ],
)
def test_ground_truths_that_cannot_be_graded(truth, cause):
    assert cause in ground_truth_problem(truth)


@pytest.mark.parametrize(
    "truth",
    [
        *(7, -0.5, 1e-9, True, [7], ["2", "3"], "(C)", "四", "Mary Ann Evans", "infinitely many", "18 apples"),
        *(
            "9.8 meters per second squared",
            "2 hours and 30 minutes",
            "March 14",
            "a = 2 or a = 3",
            r"2 \text{ if } x>0",
        ),
        *("She has 9 and buys 9.\n#### 18", r"We add them all up, and so it is $\boxed{18}$.", "The answer is 18."),
    ],
)
def test_ground_truths_that_can_be_graded(truth):
    assert ground_truth_problem(truth) is None
    assert math_answer(f"<answer>{truth[0] if isinstance(truth, list) else truth}</answer>", truth) == 1


def test_no_public_ground_truth_is_refused(public_data):
    truths = [row["final_answer"] for row in json.loads((public_data / "math500_first_half.json").read_text())]
    for name in ("gsm8k_train.jsonl", "gsm8k_test.jsonl"):
        truths += [json.loads(line)["answer"] for line in (public_data / name).read_text().splitlines()]
    assert [truth for truth in truths if ground_truth_problem(truth)] == []


REPEATED = [
    "#### 1) a ",
    "<answer>1",
    r"\boxed{",
    r"\boxed{1} ",
    "Answer: ",
    "the answer is 1 ",
    "$1",
    "1,",
    "1",
    "111 ",
]
REPEATED += [" ", "\n", "*", "(", r"\(", r"\[", r"\text{", "1 or ", "not ", "a ", "1+", "(a b c ", "²"]


@pytest.mark.parametrize("piece", REPEATED)
def test_a_long_repetitive_text_gets_a_score(piece, monkeypatch):
    monkeypatch.setattr(formulas, "_math_verify", lambda: lambda truth, candidate: False)
    text = piece * (8_000 // len(piece))
    for completion in (text, f"Answer: {text}!", f"<answer>{text}</answer>", rf"\boxed{{{text}}}"):
        assert [math_answer(completion, truth) for truth in ("7", "x + 7", "B", "east")] == [0] * 4
    assert math_answer("7", text) == 0
