"""rayrl's steps, with engine and learner on one device. One more step runs under the profiler."""

import time
from pathlib import Path
from typing import Any

import ray

import rayrl
from benchmarks.gpu.workload import GROUP_SIZE, LR, Workload, reward
from benchmarks.harness import serve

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
    steps: list[dict[str, float]] = []
    profile: dict[str, Any] = {}

    def timed_loop(run: rayrl.Session) -> None:
        """The built-in loop, with a clock between its calls."""
        learner, clock = run._learners._ranks[0], time.perf_counter
        start = clock()
        for groups in run.rollouts():
            generated, is_profiled = clock(), run.step == last_step - 1
            batch = run.load(
                groups, minibatches=run.config.learner.updates_per_step, epochs=run.config.learner.passes_per_step
            )
            if is_profiled:
                ray.get(learner.__ray_call__.remote(start_profile))
            loaded = clock()
            for minibatch in batch:
                run.forward_backward(minibatch)
                run.optim_step()
            trained = clock()
            if is_profiled:
                profile.update(ray.get(learner.__ray_call__.remote(end_profile)))
            run.sync()
            synced = clock()
            run.end_step()
            phases = {
                "generate": generated - start,
                "load": loaded - generated,
                "train": trained - loaded,
                "sync": synced - trained,
            }
            steps.append(phases | {"step": clock() - start, "tokens": sum(sum(group.lengths) for group in groups)})
            start = clock()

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
    config = rayrl.load_config(None, settings | options["overrides"])
    rayrl.train(config, loop=timed_loop, dataset=work.rows(last_step), rewards=reward)
    return {"steps": steps[1:-1], "profile": profile}


if __name__ == "__main__":
    serve(measure)
