"""`builtin:arithmetic`: short sums with whole-number answers, for the quickstart."""

import functools
import random

SIZES = {"test": 300, "train": 8000}


def arithmetic_rows(split: str) -> list[dict[str, str]]:
    problems = _problems()
    chosen = problems[: SIZES["test"]] if split == "test" else problems[SIZES["test"] :]
    return [{"prompt": f"What is {expression}?", "answer": str(value)} for expression, value in chosen]


@functools.cache
def _problems() -> list[tuple[str, int]]:
    """Returns distinct problems. They are shuffled at the end because the easy ones, being few, are drawn first."""
    rng = random.Random(0)
    problems: dict[str, int] = {}
    while len(problems) < sum(SIZES.values()):
        expression, value = _problem(rng)
        problems[expression] = value
    return rng.sample(list(problems.items()), len(problems))


def _problem(rng: random.Random) -> tuple[str, int]:
    operator = rng.choices(["+", "-", "*", "/", "chain"], [3, 3, 4, 4, 0.3])[0]
    a, b, factor = _number(rng), _number(rng), rng.choice([*range(2, 13), 15, 20, 30, 40, 50, 100])
    if operator == "+":
        return f"{a} + {b}", a + b
    if operator == "-":
        return f"{max(a, b)} - {min(a, b)}", abs(a - b)
    if operator == "*":
        return rng.choice([f"{a} * {factor}", f"{factor} * {a}"]), a * factor
    if operator == "/":
        quotient = a if a * factor < 1000 else rng.randint(1, 9)
        return f"{quotient * factor} / {factor}", quotient
    return f"{a} + {b} + {factor}", a + b + factor


def _number(rng: random.Random) -> int:
    """Draws a number that is mostly small or round, as in word problems."""
    step, most = rng.choices([(1, 12), (1, 30), (1, 99), (5, 20), (10, 30), (50, 19)], [4, 4, 2, 2, 2, 1])[0]
    return step * rng.randint(1, most)
