"""Generated tokens per trained group with and without probing, in groups of 16, before and after training."""

from math import comb
from statistics import fmean

from benchmarks.harness import WORK, arithmetic_task, machine, run_module, save_bars, save_table, spread
from benchmarks.time_to_accuracy import OVERSAMPLE

TRAINING_STEPS = 6
OPTIONS = {
    "sampling.mode": "oversample",
    "sampling.group_size": 16,
    "sampling.max_staleness": 0,
    "learner.updates_per_step": 1,
    "optim.lr": 0.0,
    "learn": False,
    "max_steps": 3,
}


def expected_saving(groups: list[dict], size: int) -> float:
    """Over all probes that these whole groups could have begun with, which takes out the luck of a second run."""
    whole = probed = num_mixed = num_kept = 0.0
    for group in (group for group in groups if group["fate"] in ("trained", "flat")):
        total, right, tokens = len(group["scores"]), int(sum(group["scores"])), sum(group["lengths"])
        chance = 1 - (comb(right, size) + comb(total - right, size)) / comb(total, size)
        whole, num_mixed = whole + tokens, num_mixed + (0 < right < total)
        probed, num_kept = probed + tokens * (size + chance * (total - size)) / total, num_kept + chance
    return (whole / num_mixed) / (probed / num_kept)


def measure(name: str, options: dict) -> dict:
    return run_module(f"probing/{name}", "benchmarks.run_rayrl", arithmetic_task() | {"data.eval_path": []} | options)


def main() -> None:
    measure("training", OVERSAMPLE | {"max_steps": TRAINING_STEPS, "keep_model": True})
    # Another seed gives mostly other prompts than those it was trained on.
    models = {"untrained": {}, "trained": {"model.name": str(WORK / "probing/training/run/final"), "seed": 1}}
    rows, costs, expected = [], {}, []
    for model, options in models.items():
        runs = {size: measure(f"{model}-{size}", OPTIONS | options | {"sampling.probe_size": size}) for size in (0, 4)}
        for size, run in runs.items():
            name, steps = f"{model}, {f'probes of {size}' if size else 'no probe'}", run["steps"][1:]
            costs[name] = [step["sampling/tokens_generated"] / step["sampling/groups_trained"] for step in steps]
            trained, generated = (sum(step[f"sampling/groups_{n}"] for step in steps) for n in ("trained", "generated"))
            saving = fmean(costs[f"{model}, no probe"]) / fmean(costs[name])
            seconds = spread([step["time/wait"] for step in steps])
            rows.append([name, f"{trained / generated:.0%}", spread(costs[name], ".0f"), f"{saving:.2f}", seconds])
        savings = (f"{expected_saving(runs[0]['groups'], size):.2f} for {size}" for size in (2, 3, 4, 8))
        expected.append(f"{', '.join(savings)} on the {model} model")
    header = ["", "prompts kept", "tokens per trained group", "saving", "seconds generating, per step"]
    notes = (
        "Means and ranges over 3 steps of 16 trained groups of 16, with the weights held still. The trained model has "
        f"had {TRAINING_STEPS} steps of `oversample`. On the very groups of the runs without probes, the "
        f"expected saving by probe size is {', and '.join(expected)}. {machine()}"
    )
    save_table("probing", "What probing saves", header, rows, notes)
    save_bars("probing", "generated tokens per trained group", costs)


if __name__ == "__main__":
    main()
