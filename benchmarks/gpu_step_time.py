"""A step on one GPU at equal work: rayrl, TRL with colocated vLLM, and vLLM alone.

Options of `rayrl train`, such as --learner.micro_batch_tokens 16384, go to rayrl's side. Without a GPU it runs at a
size that only shows that it works.
"""

import argparse
import dataclasses
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from importlib.metadata import version
from statistics import fmean
from typing import Any

import torch

from benchmarks.gpu.workload import GROUP_SIZE, Workload
from benchmarks.harness import DTYPE, WORK, machine, run_module, save_table, spread, table
from rayrl.cli.arguments import parse_arguments
from rayrl.sessions.wiring import LEARNER_ALLOCATOR

NAME = "gpu_step_time"
WORKLOADS = {  # the first has the shape of Qwen2.5-0.5B
    "cuda": Workload("cuda", "bfloat16", 24, 896, 4864, 2, 151_936, 32, 128, 512, num_steps=4),
    "cpu": Workload("cpu", DTYPE, 2, 256, 1024, 2, 8192, 4, 32, 256, num_steps=4),
}
SIDES = ("rayrl", "trl", "vllm")
SIDE_SECONDS = 330  # after which a side counts as hung
# Dense bfloat16, from NVIDIA's data sheets. The first name that matches counts.
PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H100": 989e12,
    "H200 NVL": 835e12,
    "H200": 989e12,
    "A100": 312e12,
}
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}
CPU_ENVIRONMENT = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCH_COMPILE_DISABLE": "1",
    "OMP_NUM_THREADS": str(len(os.sched_getaffinity(0))),
    **LEARNER_ALLOCATOR,
}


def figures(work: Workload, results: dict[str, Any], card: str) -> Iterator[list[str]]:
    """Rows of a name and a value. A side that failed has none."""
    ours, trl, bare = (results.get(side, {}).get("steps", []) for side in SIDES)

    def seconds(steps: list[dict[str, float]], phase: str) -> list[float]:
        return [step[phase] for step in steps]

    def rates(steps: list[dict[str, float]]) -> list[float]:
        return [step["tokens"] / step["generate"] for step in steps]

    for name, steps in (("rayrl", ours), ("TRL", trl)):
        if steps:
            yield [f"{name}: seconds a step", spread(seconds(steps, "step"), ".2f")]
    if ours and trl:
        ratio = fmean(seconds(ours, "step")) / fmean(seconds(trl, "step"))
        yield ["**step time, over TRL's**", f"{ratio:.2f}"]
    for name, steps in (("rayrl", ours), ("vLLM alone", bare)):
        if steps:
            yield [f"{name}: generated tokens a second", spread(rates(steps), ",.0f")]
    if ours and bare:
        yield ["**generation, over vLLM alone**", f"{fmean(rates(ours)) / fmean(rates(bare)):.2f}"]
    if not ours:
        return
    phases = {
        "generate": "generating",
        "load": "to sleep and load the batch",
        "train": "training",
        "sync": "to wake and sync",
    }
    for phase, name in phases.items():
        yield [f"rayrl: seconds {name}", spread(seconds(ours, phase), ".2f")]
    outside = [1 - (step["generate"] + step["train"]) / step["step"] for step in ours]
    yield ["**share of a step outside generating and training**", spread(outside, ".1%")]
    peaks = {
        "the data sheet's peak": next((peak for name, peak in PEAK_FLOPS.items() if name in card), None),
        "a large matrix product's": results.get("vllm", {}).get("matmul_flops"),
    }
    for name, peak in peaks.items():
        if peak:
            shares = [work.training_flops / each / peak for each in seconds(ours, "train")]
            yield [f"the learner's FLOPs, as a share of {name} {peak / 1e12:.3g} TFLOP/s", spread(shares, ".1%")]


def method(work: Workload, overrides: dict[str, Any]) -> str:
    parameters = (work.layer_parameters + work.vocabulary * work.hidden) / 1e6
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl"))
    return (
        f"A random Llama of {parameters:.0f}M parameters, in {work.dtype} with float32 master weights. A step is "
        f"{work.num_prompts} prompts of {work.prompt_tokens} tokens x {GROUP_SIZE} completions of exactly "
        f"{work.completion_tokens}, and one AdamW update on all of them, with DAPO's loss corrected for the sampler's "
        f"log-probs. Mean and range of {work.num_steps} steps, after one that warms up. Neither trainer checkpoints "
        f"activations, and TRL's engine does not sleep. {versions}."
        + (f" rayrl's options: {overrides}." if overrides else "")
        + (" torch.compile was off." if work.device == "cuda" and os.environ.get("TORCH_COMPILE_DISABLE") else "")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--keep", nargs="+", choices=SIDES, default=[], help="sides to take over from the last run")
    arguments, rest = parser.parse_known_args()
    overrides = parse_arguments(rest).overrides
    started = time.monotonic()
    on_gpu = torch.cuda.is_available()
    work, card = WORKLOADS["cuda" if on_gpu else "cpu"], torch.cuda.get_device_name() if on_gpu else ""
    model = WORK / NAME / "model"
    shutil.rmtree(model, ignore_errors=True)
    work.save_model(model)

    options = {"workload": dataclasses.asdict(work), "model": str(model), "overrides": overrides}
    results, notes = {}, [method(work, overrides)]
    for side in SIDES:
        name = f"{NAME}/{card.replace(' ', '-') or 'cpu'}/{side}"
        if side not in arguments.keep:
            (WORK / f"{name}.json").unlink(missing_ok=True)
        env = ENVIRONMENT | ({} if on_gpu or side == "rayrl" else CPU_ENVIRONMENT)
        try:
            results[side] = run_module(name, f"benchmarks.gpu.{side}_side", options, env, SIDE_SECONDS)
        except subprocess.CalledProcessError:
            print((WORK / name / "output.txt").read_text(errors="replace")[-3000:])
            notes.append(f"**The {side} side failed.**")
            continue
        if {step["tokens"] for step in results[side]["steps"]} != {work.num_completions * work.completion_tokens}:
            sys.exit(f"The work was not equal: {side} generated {results[side]['steps']}.")

    if on_gpu:
        notes.append(f"Measured on one {card}, in {time.monotonic() - started:.0f} seconds.")
    else:
        notes.append(
            f"{machine()} This size only shows that the benchmark works. TRL's engine is made to keep its weights "
            "unpacked, since TRL cannot otherwise load them on a CPU."
        )
    if profile := results.get("rayrl", {}).get("profile"):
        rows = [
            [f"`{op}`", count, f"{each:.3f}", f"{each / profile['seconds']:.1%}"] for each, op, count in profile["rows"]
        ]
        notes += [
            "## Profile",
            f"The learner's operations in one more step, which took {profile['seconds']:.2f} seconds of the device.",
            table(["operation", "calls", "seconds", "share"], rows),
        ]
    title = f"A step on one {card}" if on_gpu else "A step at the CPU size, with no GPU"
    save_table(NAME, title, ["figure", "measured"], list(figures(work, results, card)), "\n\n".join(notes))
    sys.exit(len(results) < len(SIDES))


if __name__ == "__main__":
    main()
