"""A right answer stays right however it is dressed, and any change to what it says makes it wrong."""

from fractions import Fraction

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from rayrl.rewards import math_answer

MARKED = [
    r"\boxed{{{}}}",
    r"So we get $\boxed{{{}}}$.",
    "Therefore\n\\[\n\\boxed{{{}}}\n\\]",
    "<answer>{}</answer>",
    "<answer>\n${}$\n</answer>",
    "#### {}",
    "Answer: {}",
    "**Final Answer:** {}",
    "The answer is ${}$.",
    r"The final answer is \({}\).",
]
BEFORE = [
    "",
    "There are 17 rows of 23, so 391 in all.\n",
    "<think>Is it \\boxed{9973}? The answer is 9973. No.</think>\n",
    "[THINK]#### 9973[/THINK]",
    "Step 1: let x = 9973.\nStep 2: that was too large.\n\n",
]
AFTER = ["", "\n", "\nIt took 3 steps.", "\n\nI checked this in 2 ways."]
UNITS = [
    ("cm", "centimeters"),
    ("km", "kilometres"),
    ("kg", "kilograms"),
    ("MB", "megabytes"),
    ("GB", "gigabytes"),
    ("min", "minutes"),
    ("hours", "hrs"),
    ("ft", "feet"),
    ("km/h", "kilometers per hour"),
    ("cm^2", "square centimeters"),
]
RELATIONS = {"<": ["<"], ">": [">"], r"\le": [r"\leq", "<=", "≤"], r"\ge": [r"\geq", ">=", "≥"], r"\neq": ["!=", "≠"]}

frames = st.builds(
    "{}{}{}".format, *map(st.sampled_from, ([b.replace("{", "{{").replace("}", "}}") for b in BEFORE], MARKED, AFTER))
)
whole = st.integers(-(10**9), 10**9)
values = whole.map(Fraction) | st.builds(Fraction, whole, st.sampled_from([2, 3, 4, 7, 10, 100, 1000]))
small = st.integers(-99, 99)
few = settings(max_examples=40)  # these go to math-verify


@st.composite
def written(draw, value):
    """One of the ways to write a number."""
    size, top, bottom = abs(value), abs(value.numerator), value.denominator
    if bottom == 1:
        grouped = f"{top:,}"
        forms = [f"{top}", f"{top}.0", grouped, *(grouped.replace(",", gap) for gap in ("{,}", r"\,", r",\!"))]
        forms += [rf"{top}0 \times 10^{{-1}}"] * bool(top)
    else:
        forms = [f"{top}/{bottom}", rf"\frac{{{top}}}{{{bottom}}}", rf"\dfrac{{{2 * top}}}{{{2 * bottom}}}"]
        if size > 1:
            forms += [
                f"{top // bottom} {top % bottom}/{bottom}",
                rf"{top // bottom}\frac{{{top % bottom}}}{{{bottom}}}",
            ]
        if 1000 % bottom == 0:
            forms += [f"{top // bottom}.{int(size % 1 * 1000):03}", f"{int(size * 1000)}e-3"]
    sign = draw(st.sampled_from(["-", "\u2212", "\u2013"])) if value < 0 else ""
    font = draw(st.sampled_from(["{}", "{}", r"\mathbf{{{}}}", "x = {}"]))
    return font.format(sign + draw(st.sampled_from(forms)))


def truth_of(value):
    return (
        str(value)
        if value.denominator == 1
        else rf"{'-' * (value < 0)}\frac{{{abs(value.numerator)}}}{{{value.denominator}}}"
    )


@settings(max_examples=300)
@given(st.data(), values, frames)
def test_a_number_is_right_however_it_is_written(data, value, frame):
    assert math_answer(frame.format(data.draw(written(value))), truth_of(value)) == 1


@settings(max_examples=300)
@given(st.data(), values, frames)
def test_another_value_or_sign_is_wrong(data, value, frame):
    other = data.draw(
        st.sampled_from([-value, value + 1, value * 10, value * 1000, value + Fraction(1, 1000), Fraction(9973)])
    )
    assume(other != value)
    assert math_answer(frame.format(data.draw(written(other))), truth_of(value)) == 0


@given(st.integers(1, 9999), st.sampled_from([("thousand", 3), ("million", 6), ("billion", 9)]), frames)
def test_a_scale_counts(number, scale, frame):
    completion = frame.format(rf"{number} \text{{ {scale[0]}}}")
    assert (math_answer(completion, number), math_answer(completion, number * 10 ** scale[1])) == (0, 1)


@given(st.data(), st.integers(1, 9999), st.sampled_from(UNITS), st.sampled_from(UNITS), frames)
def test_a_unit_may_be_left_out_or_spelt_out_but_not_changed(data, number, unit, other, frame):
    truth = rf"{number}\text{{ {unit[0]}}}"
    assert math_answer(frame.format(number), truth) == 1
    completion = frame.format(rf"{number} \text{{ {data.draw(st.sampled_from(other))}}}")
    assert math_answer(completion, truth) == (other == unit)


@few
@given(st.data(), small, st.sampled_from(list(RELATIONS)), st.sampled_from(list(RELATIONS)), frames)
def test_a_relation_is_right_only_as_itself(data, number, relation, other, frame):
    completion = frame.format(f"x {data.draw(st.sampled_from(RELATIONS[other]))} {number}")
    assert math_answer(completion, f"x {relation} {number}") == (other == relation)
    assert math_answer(completion, number) == math_answer(frame.format(number), f"x {relation} {number}") == 0


@given(st.data(), st.lists(small, min_size=2, max_size=5), frames)
def test_a_list_is_right_in_any_order_and_only_with_each_repeat(data, items, frame):
    def score(given):
        return math_answer(frame.format(", ".join(map(str, given))), ", ".join(map(str, items)))

    shuffled = data.draw(st.permutations(items))
    assert (score(shuffled), score(shuffled[1:]), score([*shuffled, items[0]])) == (1, 0, 0)
    assert score([shuffled[1], *shuffled[1:]]) == (shuffled[0] == shuffled[1])


@given(st.data(), st.lists(small, min_size=2, max_size=4), frames)
def test_a_tuple_is_right_only_in_its_order(data, items, frame):
    shuffled = data.draw(st.permutations(items))
    assert math_answer(frame.format(tuple(shuffled)), str(tuple(items))) == (shuffled == items)


@few
@given(st.integers(2, 30), st.integers(1, 30), st.sampled_from(["x", "t", r"\theta", r"\pi", r"\sqrt{2}"]), frames)
def test_a_formula_is_right_in_another_order_and_wrong_with_another_sign(a, b, symbol, frame):
    truth = f"{a}{symbol} + {b}"
    assert math_answer(frame.format(f"{b} + {a}{symbol}"), truth) == 1
    assert math_answer(frame.format(f"{a}{symbol} - {b}"), truth) == math_answer(frame.format(b), truth) == 0


@given(
    st.sampled_from("ABCDE"),
    st.sampled_from("ABCDE"),
    st.sampled_from(["{}", "({})", "{}) Paris", r"\textbf{{({})}}\ 12"]),
    frames,
)
def test_a_choice_is_its_letter(truth, letter, form, frame):
    assert math_answer(frame.format(form.format(letter)), truth) == (letter == truth)


@given(
    whole,
    st.sampled_from(["not {}", "{} or {other}", "{other} or {}", "more than {}", "{}, {other}"]),
    st.sampled_from(MARKED),
)
def test_a_denial_a_bound_or_a_hedge_is_wrong(number, form, frame):
    assert math_answer(frame.format(form.format(number, other=number + 1)), number) == 0
