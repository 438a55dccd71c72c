"""The controller's throughput and memory, with engines and learners that answer at once. Ray and rewards are real."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import rayrl
from benchmarks.harness import cached, machine, save_bars, save_table, spread
from rayrl.cluster import wiring
from rayrl.parcels import ParcelActor
from rayrl.records import Completion, RolloutGroup, RolloutRequest
from tests.tiny import save_tiny_model

STEPS, PROMPTS_PER_STEP = 100, 64


class Instant(ParcelActor):
    """Stands in for a rollout actor and for a learner."""

    def __init__(self, *_: Any) -> None:
        super().__init__()
        self._version = 0

    async def generate(self, request: RolloutRequest) -> tuple[None, RolloutGroup]:
        arrays = np.zeros(24, np.int32), np.zeros(24, np.float32), np.ones(24, bool)
        rights = np.random.default_rng(request.seed).random(request.num_completions) < 0.08  # half the groups are flat
        completions = (Completion(*arrays, str(int(right)), "stop", self._version, self._version) for right in rights)
        return None, RolloutGroup(request.prompt, tuple(completions))

    def resume(self, version: int, probe: Any) -> list[float]:
        self._version = version
        return [0.0]

    def probe(self) -> tuple[list[int], list[float]]:
        return [0, 0], [0.0]

    def train(self, *_: Any) -> dict[str, float]:
        return {}

    def nothing(self, *_: Any) -> list[Any]:
        return []

    start = ping = pause = locate = open_rendezvous = connect = send_weights = export = nothing


def rows() -> Iterator[dict[str, str]]:
    while True:
        yield {"prompt": "What is 0 + 1?", "answer": "1"}


def measure() -> list[dict[str, float]]:
    wiring.RolloutActor = wiring.LearnerActor = Instant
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
        f"{PROMPTS_PER_STEP} trained groups of 8 per step, with half of all groups flat, scored by `math_answer` and "
        "logged as in any run. The controller, the actors and the reward workers share the same cores. The range is "
        f"over tenths of the run. {machine()}"
    )
    save_table("controller", "The controller with instant engines", ["figure", "measured"], table, notes)
    save_bars("controller", "groups per second", {"rayrl": rates})


if __name__ == "__main__":
    main()
