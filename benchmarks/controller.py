"""The controller's throughput and memory, with engines and learners that answer at once. Ray and rewards are real."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

import rayrl
from benchmarks.harness import cached, machine, save_bars, save_table, spread
from benchmarks.stand_ins import InstantEngine, InstantLearner
from rayrl.sessions import wiring
from tests.tiny import save_tiny_model

STEPS, PROMPTS_PER_STEP = 100, 64


def rows() -> Iterator[dict[str, str]]:
    while True:
        yield {"prompt": "What is 0 + 1?", "answer": "1"}


def measure() -> list[dict[str, float]]:
    wiring.RolloutActor, wiring.LearnerActor = InstantEngine, InstantLearner
    steps = []

    def note(step: int, metrics: dict[str, float]) -> None:
        if step:
            groups, memory = metrics["sampling/groups_generated"], psutil.Process().memory_info().rss
            steps.append({"groups": groups, "seconds": metrics["time/elapsed"], "mib": memory / 2**20})

    with tempfile.TemporaryDirectory() as folder:
        options = {
            "model.name": save_tiny_model(Path(folder, "model")),
            "output_dir": f"{folder}/run",
            "max_steps": STEPS,
            "sampling.prompts_per_step": PROMPTS_PER_STEP,
            "sampling.max_new_tokens": 96,
            "data.streaming": True,
            "checkpoint.every": 0,
            "cluster.colocate": False,
            "log.every": 20,
        }
        rayrl.train(rayrl.load_config(None, options), dataset=rows, callbacks=[note])
    return steps


def main() -> None:
    steps, tenth = cached("controller", measure), STEPS // 10
    rates = [
        sum(step["groups"] for step in steps[start + 1 : start + tenth])
        / (steps[start + tenth - 1]["seconds"] - steps[start]["seconds"])
        for start in range(0, STEPS, tenth)
    ]
    early, late = steps[tenth - 1]["mib"], steps[-1]["mib"]
    table = [
        ["groups per second", spread(rates, ".0f")],
        [f"MiB after {tenth} steps", f"{early:.0f}"],
        [f"MiB after {STEPS} steps", f"{late:.0f} ({late / early - 1:+.1%})"],
    ]
    notes = (
        f"{PROMPTS_PER_STEP} trained groups of 8 per step, with zero variance in half of all groups, scored by "
        "`math_answer` and logged as in any run. The controller, the actors and the reward workers share the same "
        f"cores. The range is over tenths of the run. {machine()}"
    )
    save_table("controller", "The controller with instant engines", ["figure", "measured"], table, notes)
    save_bars("controller", "groups per second", {"rayrl": rates})


if __name__ == "__main__":
    main()
