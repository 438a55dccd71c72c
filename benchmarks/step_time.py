"""Seconds per step at equal work: 16 prompts x 8 completions of up to 24 tokens, no filter, one update."""

from statistics import fmean

from benchmarks.harness import DTYPE, arithmetic_task, machine, run_module, save_bars, save_table, spread
from rayrl.loops.wiring import LEARNER_ALLOCATOR

# The peer gets rayrl's allocator settings, and no gradient checkpointing.
TRL = {
    "micro-batches of 8": {"micro_batch": 8},
    "micro-batches of 16": {"micro_batch": 16},
    "micro-batches of 16, continuous batching": {"micro_batch": 16, "continuous": True},
}
if DTYPE == "bfloat16":
    TRL["micro-batches of 16, no float32 master weights"] = {"micro_batch": 16, "weights": "bfloat16"}
EQUAL_WORK = {"sampling.mode": "off", "sampling.max_staleness": 0, "learner.updates_per_step": 1}


def after_first_step(result: dict, metric: str) -> list[float]:
    """In the first step, memory is first touched."""
    return [step[metric] for step in result["steps"] if step["step"] > 1]


def main() -> None:
    results = {}
    for index, (name, options) in enumerate(TRL.items()):
        results[f"TRL, {name}"] = run_module(
            f"step_time/trl-{index}", "benchmarks.run_trl", options | {"max_steps": 2}, LEARNER_ALLOCATOR
        )
    options = arithmetic_task() | EQUAL_WORK | {"data.eval_path": [], "max_steps": 8}
    results["rayrl"] = run_module("step_time/rayrl", "benchmarks.run_rayrl", options)
    times = {name: after_first_step(result, "time/step") for name, result in results.items()}
    rows = [
        [
            name,
            spread(values),
            spread(after_first_step(results[name], "sampling/tokens_generated"), ".0f"),
            f"{fmean(values) / fmean(times['rayrl']):.1f}",
            f"{values[0] / times['rayrl'][0]:.1f}",
        ]
        for name, values in times.items()
    ]
    header = ["trainer", "seconds", "tokens generated", "over rayrl", "the same, for step 2 alone"]
    notes = (
        "TRL's step 2, and the mean and range of rayrl's steps 2 to 8. Answers get shorter as the model learns, which "
        f"favours the longer run, so the last column is the stricter one. {machine()}"
    )
    save_table("step_time", "Time per step at equal work", header, rows, notes)
    save_bars("step_time", "seconds per step", times)


if __name__ == "__main__":
    main()
