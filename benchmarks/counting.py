"""What the `counting` recipe learns, and whether it needs the images for that."""

import random
from pathlib import Path
from typing import Any

import rayrl
from benchmarks.harness import WORK, cached, machine, save_table
from rayrl.data.counting import MOST, counting_rows
from rayrl.runs.jsonl import read_rows

RUN = WORK / "counting" / "run"


def train() -> list[dict[str, Any]]:
    result = rayrl.train(rayrl.load_config("counting", {"output_dir": str(RUN)}))
    return [*read_rows(RUN / "metrics.jsonl"), result.metrics]


def on_shuffled_images(model: Path) -> dict[str, float]:
    rows = counting_rows("test")
    images = random.Random(0).sample([row["image"] for row in rows], len(rows))
    shuffled = [row | {"image": image} for row, image in zip(rows, images, strict=True)]
    config = rayrl.load_config("counting", {"model.name": str(model), "output_dir": str(RUN)})
    return rayrl.evaluate(config, eval_dataset=shuffled)


def main() -> None:
    before, *steps, after = cached("counting/train", train)
    shuffled = cached("counting/shuffled", lambda: on_shuffled_images(RUN / "final"))
    cases = {"before": before, f"after {len(steps)} steps": after, "after, with the images shuffled": shuffled}
    rows = [[name, f"{m['eval/accuracy']:.0%}", f"{100 * m['eval/accuracy_stderr']:.1f}"] for name, m in cases.items()]
    notes = (
        f"Greedy answers to {after['eval/num_prompts']:.0f} held-out images, on one seed. Chance is {1 / MOST:.0%}. "
        f"The steps took {sum(step['time/step'] for step in steps) / 60:.0f} minutes, and an evaluation "
        f"{before['time/eval'] / 60:.1f}. The largest log-prob gap of a step was "
        f"{max(step.get('policy/logprob_gap', 0) for step in steps):.1e}. {machine()}"
    )
    save_table("counting", "SmolVLM-256M counts shapes", ["", "accuracy", "standard error (points)"], rows, notes)


if __name__ == "__main__":
    main()
