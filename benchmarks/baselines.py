"""Sampled accuracy after equal work, for the batch sizes and learning rates around the quickstart's."""

import argparse
from statistics import fmean

from benchmarks.harness import arithmetic_task, machine, run_module, save_table, spread
from rayrl import load_config

COMPLETIONS = 768
SETTINGS = {
    "quickstart": {},
    "half the rate": {"optim.lr": 1.5e-5},
    "twice the rate": {"optim.lr": 6e-5},
    "half the batch": {"sampling.prompts_per_step": 8, "learner.updates_per_step": 1},
    "twice the batch": {"sampling.prompts_per_step": 32, "learner.updates_per_step": 4},
    "groups of 4": {"sampling.prompts_per_step": 32, "sampling.group_size": 4},
}


def measure(name: str, seed: int) -> list[dict]:
    sampling = load_config("quickstart", SETTINGS[name]).sampling
    steps = COMPLETIONS // (sampling.prompts_per_step * sampling.group_size)
    options = arithmetic_task() | SETTINGS[name] | {"seed": seed, "max_steps": steps}
    options |= {"eval.every": steps, "eval.before": False, "eval.temperature": 1}
    return run_module(f"baselines/{name}-{seed}", "benchmarks.run_rayrl", options)["steps"][1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    seeds = parser.parse_args().seeds
    runs = [{name: measure(name, seed) for name in SETTINGS} for seed in seeds]
    rows = []
    for name, options in SETTINGS.items():
        own = [run[name] for run in runs]
        rows.append(
            [
                name,
                " ".join(f"`--{key} {value}`" for key, value in options.items()),
                spread([steps[-1]["eval/accuracy"] for steps in own], ".1%"),
                spread([sum(step["time/step"] for step in steps) for steps in own], ".0f"),
                f"{fmean(step['sampling/keep_rate'] for steps in own for step in steps):.0%}",
            ]
        )
    notes = (
        f"Means and ranges over the seeds {', '.join(map(str, seeds))}. Each run generates {COMPLETIONS} completions "
        "in mode `off`, and then samples one answer at temperature 1 for each of 300 held-out prompts. That score has "
        f"a standard error of 2.6 points. {machine()}"
    )
    header = ["", "options", "accuracy", "seconds in steps", "groups mixed"]
    save_table("baselines", "Batch sizes and learning rates around the quickstart's", header, rows, notes)


if __name__ == "__main__":
    main()
