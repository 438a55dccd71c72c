"""Wall time to 28% sampled accuracy, start-up included, for TRL and for rayrl."""

import argparse
from statistics import fmean

from benchmarks.harness import arithmetic_task, machine, run_module, save_bars, save_table, spread
from rayrl.sessions.wiring import LEARNER_ALLOCATOR

ACCURACY, MAX_STEPS, EVAL_EVERY, EVAL_PROMPTS = 0.28, 15, 3, 300
TRL = {"micro_batch": 8, "updates_per_step": 2}  # within the noise of its fastest with float32 master weights
MODES = ("off", "oversample")


def measure(name: str, seed: int) -> list[dict]:
    """Returns the steps of one run, by TRL or by rayrl in one of `MODES`."""
    folder, options = f"time_to_accuracy/{name}-{seed}", {"seed": seed, "max_steps": MAX_STEPS, "accuracy": ACCURACY}
    if name == "TRL":
        return run_module(folder, "benchmarks.run_trl", options | TRL | {"eval_every": EVAL_EVERY}, LEARNER_ALLOCATOR)[
            "steps"
        ]
    options |= arithmetic_task() | {
        "sampling.mode": name,
        "sampling.max_staleness": 0,
        "eval.max_prompts": EVAL_PROMPTS,
    }
    options |= {"eval.every": EVAL_EVERY, "eval.before": False, "eval.temperature": 1}
    return run_module(folder, "benchmarks.run_rayrl", options)["steps"]


def training_seconds(steps: list[dict]) -> float:
    """From the launch until the last weights existed, less the evaluations on the way."""
    return steps[-1]["seconds"] - sum(step.get("time/eval", 0) for step in steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    seeds = parser.parse_args().seeds
    runs: dict[str, list[list[dict]]] = {name: [] for name in ("TRL", *MODES)}
    for seed in seeds:
        for name, own in runs.items():
            own.append(measure(name, seed))
    seconds = {name: list(map(training_seconds, own)) for name, own in runs.items()}
    rows = [
        [
            name if name == "TRL" else f"rayrl, `{name}`",
            f"{sum(steps[-1]['eval/accuracy'] >= ACCURACY for steps in own)} of {len(own)}",
            spread(seconds[name], ".0f"),
            f"{fmean(seconds[name]) / fmean(seconds['TRL']):.2f}",
            spread([steps[-1]["step"] for steps in own], ".0f"),
            spread([sum(step.get("sampling/tokens_generated", 0) for step in steps) / 1e3 for steps in own], ".0f"),
            ", ".join(f"{steps[-1]['eval/accuracy']:.1%}" for steps in own),
        ]
        for name, own in runs.items()
    ]
    error = 100 * (ACCURACY * (1 - ACCURACY) / EVAL_PROMPTS) ** 0.5
    notes = (
        "A step trains on 16 groups of 8 in two updates, on-policy; under `oversample` none has zero variance. Means "
        f"and ranges over the seeds {', '.join(map(str, seeds))}. One answer is sampled at temperature 1 for each of "
        f"{EVAL_PROMPTS} held-out prompts every {EVAL_EVERY} steps, and a run ends at the first score of "
        f"{ACCURACY:.0%} or more, or after {MAX_STEPS} steps, when it counts as if it had got there. That score has a "
        f"standard error of {error:.1f} points. The clock runs from the launch, and stops for evaluations. Tokens are "
        f"those of the groups that had been trained on or dropped by the end. {machine()}"
    )
    header = ["", "reached it", "seconds", "over TRL", "steps", "thousand tokens generated", "last scores"]
    save_table("time_to_accuracy", f"Time to {ACCURACY:.0%} sampled accuracy", header, rows, notes)
    save_bars("time_to_accuracy", f"seconds to {ACCURACY:.0%}", seconds)


if __name__ == "__main__":
    main()
