"""Wall time to 28% sampled accuracy, start-up included, for TRL and for rayrl."""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from benchmarks.harness import arithmetic_task, machine, run_module, save_bars, save_table, spread
from rayrl import load_config
from rayrl.sessions.wiring import LEARNER_ALLOCATOR


@dataclass(frozen=True)
class Task:
    recipe: str
    options: Callable[[], dict]
    target: float
    eval_every: int
    eval_prompts: int


TARGET, MAX_STEPS = 0.28, 15
ARITHMETIC = Task("quickstart", arithmetic_task, TARGET, eval_every=3, eval_prompts=300)
TRL = {"micro_batch": 8, "updates_per_step": 2}  # within the noise of its fastest with float32 master weights
RELEASE = "5fad32e"
OFF = {"sampling.mode": "off", "sampling.max_staleness": 0}
OVERSAMPLE = {"sampling.mode": "oversample", "sampling.max_staleness": 1}
MODES = {
    "off": OFF,
    "resample": OFF | {"sampling.mode": "resample"},
    "oversample": OVERSAMPLE,
    "retries": OVERSAMPLE | {"sampling.max_attempts": 3},
    "probing": OVERSAMPLE | {"sampling.probe_size": 4},
}
SETTINGS = MODES | {RELEASE: OFF, "quickstart": {}, "two passes": {"learner.passes_per_step": 2}}


def measure(task: Task, name: str, seed: int) -> list[dict]:
    """The steps of one run, by TRL or with one of `SETTINGS`."""
    options = {"seed": seed, "max_steps": MAX_STEPS, "target": task.target}
    folder = f"time_to_accuracy/{task.recipe}/{name}-{seed}"
    if name == "TRL":
        options |= TRL | {"eval_every": task.eval_every}
        return run_module(folder, "benchmarks.run_trl", options, LEARNER_ALLOCATOR)["steps"]
    options |= task.options() | SETTINGS[name] | {"recipe": task.recipe, "eval.max_prompts": task.eval_prompts}
    options |= {"eval.every": task.eval_every, "eval.before": False, "eval.temperature": 1}
    commit = name if name == RELEASE else None
    return run_module(folder, "benchmarks.run_rayrl", options, commit=commit)["steps"]


def training_seconds(task: Task, name: str, steps: list[dict]) -> float:
    """From the launch until the last weights existed, less the evaluations on the way."""
    *earlier, last = (step["time/eval"] for step in steps if "time/eval" in step)
    if earlier and name != "TRL" and load_config(task.recipe, SETTINGS[name]).sampling.staleness_limit:
        # These go on generating for later steps during an evaluation, so only its own cost is taken off.
        earlier = [min(step["time/eval"] for step in measure(task, "off", 0) if "time/eval" in step)] * len(earlier)
    return steps[-1]["seconds"] - last - sum(earlier)


def compare(
    benchmark: str,
    title: str,
    names: Sequence[str],
    notes: str,
    seeds: Sequence[int] = (0, 1, 2),
    task: Task = ARITHMETIC,
) -> None:
    """Runs each trainer in turn for each seed, and sets their times against the first one's."""
    parser = argparse.ArgumentParser(description=title)
    parser.add_argument("--seeds", type=int, nargs="+", default=seeds)
    parser.add_argument("--also", nargs="+", default=[], choices=SETTINGS)
    arguments = parser.parse_args()
    seeds, names = arguments.seeds, [*names, *arguments.also]
    runs = [{name: measure(task, name, seed) for name in names} for seed in seeds]
    seconds = {name: [training_seconds(task, name, run[name]) for run in runs] for name in names}
    rows = []
    for name in names:
        own = [run[name] for run in runs]
        tokens = [sum(step.get("sampling/tokens_generated", 0) for step in steps) / 1e3 for steps in own]
        rows.append(
            [
                name,
                f"{sum(steps[-1]['eval/accuracy'] >= task.target for steps in own)} of {len(own)}",
                spread(seconds[name], ".0f"),
                f"{fmean(seconds[name]) / fmean(seconds[names[0]]):.2f}",
                spread([steps[1]["seconds"] - steps[1]["time/step"] for steps in own], ".0f") if name != "TRL" else "",
                spread([steps[-1]["step"] for steps in own], ".0f"),
                spread(tokens, ".0f"),
                ", ".join(f"{steps[-1]['eval/accuracy']:.1%}" for steps in own),
            ]
        )
    error = 100 * (task.target * (1 - task.target) / task.eval_prompts) ** 0.5
    interval = "after each step" if task.eval_every == 1 else f"every {task.eval_every} steps"
    method = (
        f"Means and ranges over the seeds {', '.join(map(str, seeds))}. One answer is sampled at "
        f"temperature 1 for each of {task.eval_prompts} held-out prompts {interval}, and a run "
        f"ends at the first score of {task.target:.0%} or more, or after {MAX_STEPS} steps, when it counts as if it "
        f"had got there. That score has a standard error of {error:.1f} points. "
        "The clock runs from the launch until the last evaluation begins, and stops "
        "for earlier ones. Where generation runs ahead during those, only the cost of the quickest evaluation alone is "
        "taken off. Tokens are those of the groups that had been trained on or dropped by the end."
    )
    header = ["", "reached it", "seconds", f"over {names[0]}", "of those, to start", "steps"]
    header += ["thousand tokens generated", "last scores"]
    save_table(benchmark, title, header, rows, f"{notes}\n\n{method} {machine()}")
    save_bars(benchmark, f"seconds to {task.target:.0%}", seconds)


if __name__ == "__main__":
    compare(
        "time_to_accuracy",
        f"Time to {TARGET:.0%} sampled accuracy",
        ["TRL", "oversample"],
        "A step trains on 16 groups of 8 in two updates; rayrl's are all mixed.",
    )
