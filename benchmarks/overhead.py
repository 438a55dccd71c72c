"""What rayrl adds to the libraries' own work: to a step, and to a weight sync."""

from statistics import fmean

from benchmarks.harness import arithmetic_task, machine, run_module, save_bars, save_table, spread
from benchmarks.step_time import EQUAL_WORK
from rayrl.sessions.wiring import LEARNER_ALLOCATOR

STEPS = 6


def main() -> None:
    # With no learning, no shuffling and the same seeds, both sample the same completions, but for rounding.
    options = {"data.eval_path": [], "data.shuffle": False, "optim.lr": 0.0, "max_steps": STEPS}
    ours = run_module("overhead/rayrl", "benchmarks.run_rayrl", arithmetic_task() | EQUAL_WORK | options)["steps"][2:]
    bare = run_module("overhead/bare", "benchmarks.run_bare", {"max_steps": STEPS}, LEARNER_ALLOCATOR)[1:]
    parts = {  # rayrl's metric, and the bare script's work that it is set against
        "step, with scoring and sync": ("time/step", ["generate", "train"]),
        "generating and scoring": ("time/wait", ["generate"]),
        "training": ("time/train", ["train"]),
        "sending and loading the weights": ("transfer", ["broadcast", "load"]),
        "sync: that, with the pause and the probe": ("time/sync", ["broadcast", "load"]),
    }
    rows, times = [], {}
    for name, (metric, work) in parts.items():
        own = times[f"rayrl: {name}"] = [step[metric] for step in ours]
        least = times[f"bare: {' + '.join(work)}"] = [sum(step[key] for key in work) for step in bare]
        ratio = f"{fmean(own) / fmean(least):.2f}"
        rows.append([name, spread(own, ".2f"), " + ".join(work), spread(least, ".2f"), ratio])
    tokens = [
        sum(step[key] for step in steps) for steps, key in ((ours, "sampling/tokens_generated"), (bare, "tokens"))
    ]
    notes = (
        f"Means and ranges over steps 2 to {STEPS}, in which rayrl generated {tokens[0]:,} tokens and the bare script "
        f"{tokens[1]:,}. The bare script is one process with no Ray and no DeepSpeed. It too skips flat groups and "
        f"computes a group's prompt once; rayrl also computes once what completions or prompts begin with. {machine()}"
    )
    header = ["rayrl", "seconds", "bare", "seconds", "ratio"]
    save_table("overhead", "Overhead over bare vLLM and torch", header, rows, notes)
    save_bars("overhead", "seconds", times)


if __name__ == "__main__":
    main()
