"""Time at ten times the size, for inputs on which readers and graders easily take quadratic time."""

import json
import logging
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.harness import machine, save_table
from rayrl.config.data import DataConfig
from rayrl.data import open_data, read_rows
from rayrl.rewards import math_answer
from tests.tiny import tiny_tokenizer

PIECES = ("#### 1) a ", "#### a ", "<answer>1", "\\boxed{", "Answer: ", "$1", "1,", "1", " ", "\\(", "1 or ")


def cases(folder: Path, size: int) -> dict[str, Callable[[], Any]]:
    def reading(name: str, text: str) -> Callable[[], Any]:
        (folder / name).write_text(text)
        return lambda: list(read_rows(DataConfig(path=folder / name)))

    texts = {piece: piece * (size // len(piece)) + "\n!" for piece in PIECES}
    turns = [{"role": role, "content": "x" * 50} for role in ("user", "assistant")] * (size // 100)
    options = {"seed": 0, "num_epochs": 1, "dataset": [{"messages": turns}]}
    return {
        "grading completions of repeats": lambda: [math_answer(text, g) for text in texts.values() for g in ("7", "x")],
        "grading against ground truths of repeats": lambda: [math_answer("7", text) for text in texts.values()],
        "reading such ground truths": reading(
            "a.jsonl", "".join(json.dumps({"prompt": "Q", "solution": t}) for t in texts.values())
        ),
        "a TSV with unclosed quotes": reading("a.tsv", "prompt\tanswer\n" + '"a b c d\t1\n' * (size // 10)),
        "a wrapped JSON file": reading("a.json", json.dumps({"data": [{"prompt": "a"}] * (size // 10)})),
        "the mask of one conversation": partial(
            open_data, DataConfig(max_tokens=10**7), "sft", tiny_tokenizer(), **options
        ),
    }


def main() -> None:
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        small, large = (
            {name: timeit.repeat(case, number=1, repeat=4)[1:] for name, case in cases(Path(folder), size).items()}
            for size in (20_000, 200_000)
        )
    rows = []
    for name, times in small.items():
        ranges = [f"{min(some):.3f} to {max(some):.3f}" for some in (times, large[name])]
        rows.append([name, *ranges, f"{min(large[name]) / min(times):.1f}"])
    header = ["input", "seconds at 20,000 characters", "at 200,000", "ratio of the quickest"]
    save_table("input_size", "Time at ten times the size", header, rows, f"Three runs each, after one. {machine()}")


if __name__ == "__main__":
    main()
