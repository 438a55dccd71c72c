"""The real controller, reward actors, plan and checkpoints at the batch of `dapo_32b`, and at a tenth of it.

A step is generated and handed out, and is then stopped by SIGTERM. The run saves, resumes, and takes the step.
"""

import asyncio
import os
import resource
import signal
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import ray

import rayrl
from benchmarks.harness import machine, run_module, save_table, serve
from benchmarks.stand_ins import InstantEngine, InstantLearner
from rayrl.cluster import placement
from rayrl.cluster.connect import connect
from rayrl.cluster.supervision import Supervisor
from rayrl.sessions import trainer, wiring
from rayrl.sessions.buffer import RolloutBuffer
from rayrl.sessions.run import Run
from tests.tiny import save_tiny_model

NUM_RANKS, NUM_ENGINES = 64, 4
SIZES = {"a tenth": 51, "the whole": 512}  # prompts a step
HEARTBEAT = 0.01


def rows() -> Iterator[dict[str, str]]:
    while True:
        yield {"prompt": "A problem of some 400 tokens. " * 13, "answer": "1"}


def use_stand_ins(num_ranks: int) -> list[Any]:
    """Returns the learners. Both runs use the same ones, since 64 processes take a minute to start on two cores."""
    placement.CPUS_PER_ACTOR = wiring.CPUS_PER_ACTOR = 0.01
    learners = [ray.remote(num_cpus=0)(InstantLearner).remote(f"learner-{rank}") for rank in range(num_ranks)]
    wiring.RolloutActor, wiring.ActorFactory.learner = InstantEngine, lambda _, name, rank: learners[rank]
    kill = ray.kill
    ray.kill = lambda handle: handle in learners or kill(handle)
    ray.get([learner.ping.remote() for learner in learners])
    return learners


def watch() -> dict[str, list[float]]:
    """From now on: the seconds of each phase and of each heartbeat of the controller's loop, and the batch's size."""
    found: dict[str, list[float]] = defaultdict(list)

    def time_calls(owner: Any, name: str) -> None:
        original = getattr(owner, name)

        async def timed(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = await original(*args, **kwargs)
            found[name].append(time.perf_counter() - start)
            return result

        setattr(owner, name, timed)

    for owner, name in ((RolloutBuffer, "next_batch"), (trainer.Trainer, "train"), (Run, "_save"), (Run, "restore")):
        time_calls(owner, name)
    plan_step, run = trainer.plan_step, Supervisor.run

    def timed_plan(groups: Any, *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        shares = plan_step(groups, *args, **kwargs)
        found["plan"].append(time.perf_counter() - start)
        found["batch"].append(sum(4 * group.prompt_length + 9 * sum(group.lengths) for group in groups))
        for updates in zip(*(share.passes[0] for share in shares), strict=True):
            loads = [sum(groups[g].lengths[i] for unit in update.units for g, i in unit) for update in updates]
            found["busiest"].append(max(loads) * len(loads) / sum(loads))
        if len(found["plan"]) == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return shares

    async def beat() -> None:
        while True:
            start = time.perf_counter()
            await asyncio.sleep(HEARTBEAT)
            found["blocked"].append(time.perf_counter() - start - HEARTBEAT)

    async def run_with_heartbeat(supervisor: Supervisor, main: Any) -> Any:
        supervisor.spawn(beat())
        return await run(supervisor, main)

    def watch_memory() -> None:
        """Its own pages. The others are libraries' code, and Ray's store, which all of a node's processes map."""
        while True:
            usage = psutil.Process().memory_info()
            found["own"] = [max([usage.rss - usage.shared, *found["own"]])]
            time.sleep(0.02)

    def watch_reward_actors() -> None:
        while True:
            with suppress(psutil.Error):
                actors = [one for one in psutil.Process().children(True) if one.name().startswith("ray::Reward")]
                found["rewards"].append(
                    sum(usage.rss - usage.shared for usage in map(psutil.Process.memory_info, actors))
                )
            time.sleep(2)

    for watcher in (watch_memory, watch_reward_actors):
        threading.Thread(target=watcher, daemon=True).start()
    trainer.plan_step, Supervisor.run = timed_plan, run_with_heartbeat
    return found


def measure(folder: Path, started: float, options: dict[str, Any]) -> dict[str, float]:
    overrides = {
        "model.name": save_tiny_model(folder / "model", max_position_embeddings=32768),
        "output_dir": str(folder / "run"),
        "max_steps": 1,
        "data.eval_path": [],
        "eval.every": 0,
        "sampling": {"prompts_per_step": options["prompts"], "prompts_per_round": 3 * options["prompts"]},
        "rollout": {"num_actors": NUM_ENGINES, "tensor_parallel": 1},
        "learner": {"num_actors": options["ranks"], "sequence_parallel": 1},
        "cluster.device": "cpu",
    }
    config = rayrl.load_config("dapo_32b", overrides)
    with connect():
        learners, found = use_stand_ins(options["ranks"]), watch()

        def on_learners(function: Any) -> list[Any]:
            return ray.get([learner.__ray_call__.remote(function) for learner in learners])

        on_learners(lambda learner: setattr(learner, "abandons", True))
        assert rayrl.train(config, dataset=rows).stopped
        saved = sum(path.stat().st_size for path in (folder / "run/checkpoints").rglob("*") if path.is_file())
        on_learners(lambda learner: setattr(learner, "abandons", False))
        metrics = rayrl.train(config, dataset=rows).metrics
        received = sum(on_learners(lambda learner: learner.received))
    assert metrics["sampling/groups_trained"] == options["prompts"] and found["batch"][0] == found["batch"][1]
    return {name: max(values) for name, values in found.items()} | {
        "busiest": sum(found["busiest"]) / len(found["busiest"]),
        "generated": metrics["sampling/tokens_generated"],
        "received": received / found["batch"][0],
        "saved": saved,
        "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }


def main() -> None:
    small, large = (
        run_module(f"at_size/{count}", "benchmarks.at_size", {"prompts": count, "ranks": NUM_RANKS})
        for count in SIZES.values()
    )
    figures = [
        ("million tokens generated", "generated", 1e6, ""),
        ("MB in the batch", "batch", 1e6, ""),
        ("**received by all ranks, over the batch**", "received", 1, "under 1.2"),
        ("**seconds to plan**", "plan", 1, "under 2"),
        ("**GB of the controller's own memory, at its peak**", "own", 1e9, "under 2"),
        ("GB resident in it, with the libraries and the pages of Ray's store that it read", "memory", 1e9, ""),
        ("GB of the four reward actors' own memory, with all groups waiting at once", "rewards", 1e9, ""),
        ("**seconds that the controller's loop was blocked, at most**", "blocked", 1, "under 1"),
        ("seconds to read, generate and score", "next_batch", 1, ""),
        ("seconds to plan and hand out the shares", "train", 1, ""),
        ("MB of the checkpoint", "saved", 1e6, ""),
        ("seconds to save", "_save", 1, ""),
        ("seconds to restore", "restore", 1, ""),
        ("tokens of an update's busiest rank, over the mean", "busiest", 1, ""),
    ]
    table = [
        [name, *(f"{size[key] / unit:,.2f}" for size in (small, large)), f"{large[key] / small[key]:.1f}", target]
        for name, key, unit, target in figures
    ]
    notes = (
        f"512 groups of 16 completions of up to 20,480 tokens, chosen from 1,536, for {NUM_RANKS} learner processes. "
        "Engines answer at once with log-normal lengths, and `math_answer` scores their text. Learners take their "
        "share, compute nothing and save empty files, so the checkpoint is the finished groups. The batch is "
        "its token ids, log-probs and masks. Each rank has a share of its own; under the recipe's `sequence_parallel`, "
        f"four ranks read each share. One run of each size, with all processes on the same cores. {machine()}"
    )
    save_table("at_size", "The flagship recipe's batch", ["figure", *SIZES, "ratio", "target"], table, notes)


if __name__ == "__main__":
    serve(measure) if sys.argv[1:] else main()
