"""Seconds per step at equal work: 16 prompts x 8 completions of up to 24 tokens, no filter, one update.

A second table sets the GRPO loop of examples/loop_grpo.py beside the built-in one.
"""

import argparse
import shutil
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from functools import partial
from statistics import fmean, stdev

from benchmarks.harness import (
    DTYPE,
    EXAMPLE_LOOP,
    WORK,
    arithmetic_task,
    cached,
    machine,
    run_module,
    save_bars,
    save_table,
    spread,
    table,
)
from rayrl.sessions.wiring import LEARNER_ALLOCATOR

# The peer gets rayrl's allocator settings, and no gradient checkpointing. Its quickest settings come first.
WITHOUT_MASTERS = {"micro-batches of 16, no float32 master weights": {"micro_batch": 16, "weights": "bfloat16"}}
TRL = {
    **(WITHOUT_MASTERS if DTYPE == "bfloat16" else {}),
    "micro-batches of 16": {"micro_batch": 16},
    "micro-batches of 8": {"micro_batch": 8},
    "micro-batches of 16, continuous batching": {"micro_batch": 16, "continuous": True},
}
LOOPS = {"`--algo grpo`": {}, "`examples/loop_grpo.py`": {"loop": EXAMPLE_LOOP}}
STEPS, LOOP_STEPS = 4, 17


def after_first_step(result: dict, metric: str) -> list[float]:
    """In the first step, memory is first touched."""
    return [step[metric] for step in result["steps"] if step["step"] > 1]


def rayrl_options(num_steps: int) -> dict:
    return arithmetic_task() | {"sampling.max_staleness": 0, "data.eval_path": [], "max_steps": num_steps}


def run_in_turns(num_steps: int) -> list[dict]:
    """Runs both loops at once. They take their steps in turns, so a drift in the machine's speed falls on both."""
    shutil.rmtree(folder := WORK / "step_time" / "loops", ignore_errors=True)
    folder.mkdir(parents=True)
    shared = rayrl_options(num_steps) | {"algo": "grpo", "deterministic": True}
    with ThreadPoolExecutor() as pool:
        runs = []
        for place, own in enumerate(LOOPS.values()):
            options = shared | own | {"turns": {"folder": str(folder), "place": place}}
            runs.append(pool.submit(run_module, f"step_time/loops/run-{place}", "benchmarks.run_rayrl", options))
        try:
            wait(runs, return_when=FIRST_COMPLETED)
        finally:  # if one has failed, the other must not wait for it
            for turn in range(2 * num_steps + 2):
                (folder / str(turn)).touch()
        return [run.result() for run in runs]


def compare_loops(num_steps: int) -> str:
    """Returns a table of the example loop beside the built-in one, with its method."""
    results = cached(f"step_time/loops-{num_steps}", partial(run_in_turns, num_steps))
    seconds, tokens = (
        [after_first_step(result, metric) for result in results]
        for metric in ("time/step", "sampling/tokens_generated")
    )
    ratio = sum(seconds[1]) / sum(seconds[0])
    residuals = [example - ratio * built_in for built_in, example in zip(*seconds, strict=True)]
    error = stdev(residuals) / len(residuals) ** 0.5 / fmean(seconds[0])
    ratios = "1", f"{ratio:.3f} ± {error:.3f}"
    rows = [
        [name, spread(own, ".2f"), spread(counts, ".0f"), over]
        for name, own, counts, over in zip(LOOPS, seconds, tokens, ratios, strict=True)
    ]
    num_equal = sum(first == second for first, second in zip(*tokens, strict=True))
    return (
        f"{table(['loop', 'seconds', 'tokens generated', 'over the built-in'], rows)}\n\n"
        f"Steps 2 to {num_steps} of two deterministic runs with the same seed, in two updates a step. Both are open at "
        "once, and take each step in turn, in alternating order. The ± is the standard error over these pairs of "
        f"steps. In {num_equal} of the {len(residuals)} pairs both generated the same number of tokens."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--settings", type=int, default=len(TRL), help="how many of TRL's to run, in order")
    parser.add_argument("--only-rayrl", action="store_true", help="leave out TRL, and print the tables without saving")
    parser.add_argument(
        "--loop-steps", type=int, default=LOOP_STEPS, help="of each loop, at least 3; 0 leaves them out"
    )
    arguments = parser.parse_args()
    results = {}
    for index, (name, options) in enumerate(list(TRL.items())[: 0 if arguments.only_rayrl else arguments.settings]):
        results[f"TRL, {name}"] = run_module(
            f"step_time/trl-{index}", "benchmarks.run_trl", options | {"max_steps": STEPS}, LEARNER_ALLOCATOR
        )
    options = rayrl_options(STEPS) | {"learner.updates_per_step": 1}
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
    generate, train, sync = (fmean(after_first_step(ours, f"time/{phase}")) for phase in ("wait", "train", "sync"))
    notes = (
        f"Means and ranges over steps 2 to {STEPS} of each. Of rayrl's step, generating takes {generate:.1f} s, "
        f"training {train:.1f} s and the sync {sync:.1f} s. {machine()}"
    )
    if arguments.loop_steps:
        notes += f"\n\n{compare_loops(arguments.loop_steps)}"
    if arguments.only_rayrl:
        print(table(header, rows), notes, sep="\n\n")
    else:
        save_table("step_time", "Time per step at equal work", header, rows, notes)
        save_bars("step_time", "seconds per step", times)


if __name__ == "__main__":
    main()
