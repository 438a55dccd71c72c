"""Simulated: `oversample` against `resample` on 64 engines, with long-tailed answers and 30% of groups kept."""

from dataclasses import replace
from statistics import fmean

from matplotlib.figure import Figure

from benchmarks.harness import RESULTS, save_table, spread
from benchmarks.simulator import Hardware, Simulation, Tools, Workload
from rayrl.config.sampling import SamplingConfig

# A guess at a 7B model: one GPU per engine, and 32 more for the learners.
HARDWARE = Hardware(
    num_engines=64,
    max_sequences=256,
    decode_base=8e-3,
    decode_per_sequence=8e-5,
    prefill_per_token=4e-5,
    train_per_token=1 / 300_000,
    sync=3,
)
WORKLOAD = Workload(
    beta=(0.116, 0.116), median_tokens=1500, prompt_sigma=0.6, completion_sigma=0.6, hard_over_easy=2, prompt_tokens=200
)
TOOLS = Tools(num_calls=4, median_seconds=2, sigma=1.5, timeout=120, observation_tokens=100)
WORKLOADS = {"answers": (WORKLOAD, 5), "episodes": (replace(WORKLOAD, tools=TOOLS), 1)}  # and the seeds at staleness 0
COMMON = {"prompts_per_step": 512, "group_size": 16, "max_new_tokens": 16384}
BASELINE, TUNED = "resample", "resample, rounds of 1,856"
RUNS = {
    BASELINE: {"mode": "resample", "max_staleness": 0},
    TUNED: {"mode": "resample", "max_staleness": 0, "prompts_per_round": 1856},
    **{f"oversample, staleness {staleness}": {"max_staleness": staleness} for staleness in (0, 1, 2, 4)},
}
NOTES = f"""
The real rollout scheduler ran on a virtual clock. Nothing here was timed on hardware.

![plot](simulate_cluster.png)

`resample` generates rounds of one batch, 512 groups. Its second row is told the keep rate in advance: one round of
1,856 nearly always fills the step. Both leave the learners idle while generating; a design that shares GPUs between
the two is not simulated. At staleness 0, spare mixed groups are generated again in the next step.

Runs have 20 steps, or 10 at staleness 0. A range is over five seeds; other figures are from one. Time per step, engines busy and share of peak leave out the first
and last `max_staleness` + 2 steps, where the pipeline fills and drains; the other columns cover the whole run.

- **Engines busy**: the share of time in which an engine decodes or prefills at least one sequence.
- **Share of peak**: tokens decoded, over what engines with full batches would decode. One straggler keeps an engine busy, so this is the stricter figure.
- **Length bias**: trained groups' mean length against that of all mixed groups launched, finished or not. Where a step takes its groups in launch order, as at staleness 0, what is left is the chance of which were spare.
- **Waste**: the share of finished, mixed groups' tokens that is never trained on.

## Assumptions

A step trains on 512 groups of 16 completions, of up to 16,384 tokens. {WORKLOAD.describe()}

{TOOLS.describe()}

{HARDWARE.describe()}
"""  # noqa: E501


def measure(options: dict, workload: Workload, seed: int) -> dict[str, float]:
    config = SamplingConfig(**COMMON, **options)
    steps, edge = 20 if config.max_staleness else 10, config.max_staleness + 2
    trace = Simulation(config, workload, HARDWARE, steps, seed).run()
    seconds, busy, decoded = (
        totals[-edge - 1] - totals[edge - 1] for totals in (trace.times, trace.busy, trace.decoded)
    )
    peak = HARDWARE.max_sequences / (HARDWARE.decode_base + HARDWARE.decode_per_sequence * HARDWARE.max_sequences)
    return {
        "step": seconds / (steps - 2 * edge),
        "whole": trace.times[-1] / steps,
        "busy": busy / seconds,
        "peak": decoded / seconds / peak,
        "bias": trace.length_bias(),
        "waste": trace.waste(),
    }


def main() -> None:
    rows, figure = [], Figure(figsize=(9, 3), layout="constrained")
    panels = figure.subplots(1, len(WORKLOADS), sharey=True)
    for axes, (kind, (workload, num_seeds)) in zip(panels, WORKLOADS.items(), strict=True):
        results = {}
        for name, options in RUNS.items():
            runs = [measure(options, workload, seed) for seed in range(1 if options["max_staleness"] else num_seeds)]
            results[name] = {key: [run[key] for run in runs] for key in runs[0]}
        steps = {name: fmean(result["step"]) for name, result in results.items()}
        rows += [
            {
                "completions": kind,
                "mode": name,
                "s/step": spread(result["step"], ".0f"),
                "over resample": f"{steps[name] / steps[BASELINE]:.2f}",
                "over rounds of 1,856": f"{steps[name] / steps[TUNED]:.2f}",
                "engines busy": f"{fmean(result['busy']):.1%}",
                "share of peak": f"{fmean(result['peak']):.0%}",
                "s/step, whole run": f"{fmean(result['whole']):.0f}",
                "length bias": spread(result["bias"], "+.2%"),
                "waste": spread(result["waste"], ".1%"),
            }
            for name, result in results.items()
        ]
        axes.bar_label(axes.barh(list(steps), list(steps.values())), fmt="%.0f", padding=2)
        axes.set(title=f"Simulated: {kind}", xlabel="seconds per step", xmargin=0.15)
    panels[0].invert_yaxis()
    title, cells = "Simulated: 64 engines, 30% of groups kept", [list(row.values()) for row in rows]
    save_table("simulate_cluster", title, list(rows[0]), cells, NOTES)
    figure.savefig(RESULTS / "simulate_cluster.png", dpi=80)


if __name__ == "__main__":
    main()
