"""rayrl's steps, with engine and learner on one device. One more step runs under the profiler."""

import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from typing import Any

import rayrl
from benchmarks.gpu.workload import GROUP_SIZE, LR, Workload, reward
from benchmarks.harness import serve
from rayrl.cluster.engines import EngineWorkerGroup
from rayrl.cluster.learners import LearnerWorkerGroup

PHASES = {
    "generate": (EngineWorkerGroup, "generate"),
    "sleep": (EngineWorkerGroup, "sleep"),
    "train": (LearnerWorkerGroup, "train"),
    "sync": (EngineWorkerGroup, "sync"),
}
PROFILE_ROWS = 12


def start_profile(learner: Any) -> None:
    import torch

    learner.profile = torch.profiler.profile()
    learner.profile.start()


def end_profile(learner: Any) -> dict[str, Any]:
    """On a GPU, the operations' time in their kernels."""
    import torch

    learner.profile.stop()
    clock = "self_device_time_total" if torch.cuda.is_available() else "self_cpu_time_total"
    events = [each for each in learner.profile.key_averages() if each.device_type == torch.autograd.DeviceType.CPU]
    rows = sorted(((getattr(each, clock) / 1e6, each.key, each.count) for each in events), reverse=True)
    return {"seconds": sum(row[0] for row in rows), "rows": rows[:PROFILE_ROWS]}


def measure(folder: Path, started: float, options: dict[str, Any]) -> dict[str, Any]:
    work = Workload(**options["workload"])
    last_step = work.num_steps + 2
    calls: dict[str, list[tuple[float, float]]] = defaultdict(list)
    profile: dict[str, Any] = {}

    def time_calls(phase: str, owner: type, method: str) -> None:
        original = getattr(owner, method)

        async def timed(role: Any, *args: Any) -> Any:
            profiled = phase == "train" and len(calls[phase]) == last_step - 1
            if profiled:
                await role._ranks[0].__ray_call__.remote(start_profile)
            start = time.perf_counter()
            result = await original(role, *args)
            calls[phase].append((start, time.perf_counter()))
            if profiled:
                profile.update(await role._ranks[0].__ray_call__.remote(end_profile))
            return result

        setattr(owner, method, timed)

    for phase, (owner, method) in PHASES.items():
        time_calls(phase, owner, method)
    settings = {
        "algo": "dapo",
        "output_dir": str(folder / "run"),
        "max_steps": last_step,
        "model": {"name": options["model"], "dtype": work.dtype},
        "data": {"shuffle": False, "max_prompt_tokens": work.prompt_tokens},
        "sampling": {
            "mode": "off",
            "max_staleness": 0,
            "prompts_per_step": work.num_prompts,
            "group_size": GROUP_SIZE,
            "max_new_tokens": work.completion_tokens,
        },
        "rollout": {"engine": "vllm", "num_actors": 1},
        "learner": {"updates_per_step": 1, "num_actors": 1},
        "optim.lr": LR,
        "checkpoint.every": 0,
        "cluster": {"device": work.device, "colocate": True},
    }
    logged: list[dict[str, float]] = []
    rayrl.train(
        rayrl.load_config(None, settings | options["overrides"]),
        dataset=work.rows(last_step),
        rewards=reward,
        callbacks=[lambda step, metrics: logged.append(metrics)],
    )

    steps = []
    for (before, after), metrics in zip(pairwise(end for _, end in calls["sync"]), logged[-last_step:], strict=True):
        step = {"step": after - before, "tokens": metrics["sampling/tokens_generated"]}
        for phase, spans in calls.items():
            starts, ends = zip(*((start, end) for start, end in spans if before < end <= after), strict=True)
            step[phase] = max(ends) - min(starts)
        steps.append(step)
    return {"steps": steps[1:-1], "profile": profile}


if __name__ == "__main__":
    serve(measure)
