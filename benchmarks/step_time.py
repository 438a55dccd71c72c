"""Seconds per step at equal work: 16 prompts x 8 completions of up to 24 tokens, no filter, one update."""

import argparse
from statistics import fmean

from benchmarks.harness import DTYPE, arithmetic_task, machine, run_module, save_bars, save_table, spread
from benchmarks.time_to_accuracy import OFF, RELEASE
from rayrl.sessions.wiring import LEARNER_ALLOCATOR

# The peer gets rayrl's allocator settings, and no gradient checkpointing.
TRL = {
    "micro-batches of 8": {"micro_batch": 8},
    "micro-batches of 16": {"micro_batch": 16},
    "micro-batches of 16, continuous batching": {"micro_batch": 16, "continuous": True},
}
if DTYPE == "bfloat16":
    TRL["micro-batches of 16, no float32 master weights"] = {"micro_batch": 16, "weights": "bfloat16"}
EQUAL_WORK = OFF | {"learner.updates_per_step": 1}
STEPS = 4


def after_first_step(result: dict, metric: str) -> list[float]:
    """In the first step, memory is first touched."""
    return [step[metric] for step in result["steps"] if step["step"] > 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--settings", type=int, default=len(TRL), help="how many of TRL's to run, in order")
    results = {}
    for index, (name, options) in enumerate(list(TRL.items())[: parser.parse_args().settings]):
        results[f"TRL, {name}"] = run_module(
            f"step_time/trl-{index}", "benchmarks.run_trl", options | {"max_steps": STEPS}, LEARNER_ALLOCATOR
        )
    options = arithmetic_task() | EQUAL_WORK | {"data.eval_path": [], "max_steps": STEPS}
    results[f"rayrl at {RELEASE}"] = run_module("step_time/release", "benchmarks.run_rayrl", options, commit=RELEASE)
    ours = results["rayrl"] = run_module("step_time/rayrl", "benchmarks.run_rayrl", options)
    times = {name: after_first_step(result, "time/step") for name, result in results.items()}
    rows = [
        [
            name,
            spread(values),
            spread(after_first_step(results[name], "sampling/tokens_generated"), ".0f"),
            f"{fmean(values) / fmean(times['rayrl']):.2f}",
        ]
        for name, values in times.items()
    ]
    header = ["trainer", "seconds", "tokens generated", "over rayrl"]
    wait, train, sync = (fmean(after_first_step(ours, f"time/{phase}")) for phase in ("wait", "train", "sync"))
    notes = (
        f"Means and ranges over steps 2 to {STEPS} of each. Of rayrl's step, generating takes {wait:.1f} s, training "
        f"{train:.1f} s and the sync {sync:.1f} s. {machine()}"
    )
    save_table("step_time", "Time per step at equal work", header, rows, notes)
    save_bars("step_time", "seconds per step", times)


if __name__ == "__main__":
    main()
