"""Injects 34 seeded faults into real runs of a tiny model, and checks that each run ends whole.

    unshare --mount --map-root-user python -m benchmarks.chaos

The mount namespace lets it put a run on a small disk of its own, and fill that.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import cached, save_table
from tests.integration.commands import Command, assert_whole_run, read_jsonl, write_task

Fault = tuple[str, str, str]  # what, how, when

PHASES = {"generating": "generate", "broadcasting": "send_weights", "training": "train", "saving": "save"}
FAULTS: list[Fault] = [
    *itertools.product(("rollout actor", "reward actor", "learner"), ("killed", "frozen"), PHASES),
    ("vLLM process", "killed", "generating"),
    ("vLLM process", "frozen", "broadcasting"),
    *itertools.product(("episode worker", "episode workers' parent"), ("killed", "frozen"), ["generating"]),
    ("disk", "full", "saving"),
    *(("controller", "killed", phase) for phase in ("generating", "broadcasting", "saving")),
]
ROWS_PER_FAULT = 32
ENVIRONMENT = """
import os
import time
from pathlib import Path


class Echo:
    def reset(self):
        self.turns = 0

    def step(self, action):
        self.turns += 1
        try:  # if a victim is wanted, one episode becomes it
            Path({folder!r}, "wanted").rename(Path({folder!r}, f"victim-{{os.getpid()}}"))
            time.sleep(3)
        except FileNotFoundError:
            pass
        return action, 0.0, self.turns == 3
"""


def survive(faults: list[Fault], folder: Path, model: str, num_actors: int, patience: float = 20) -> dict[str, Any]:
    """One run that meets these faults in turn. Like a job scheduler, it repeats the command until the run ends."""
    num_rows = ROWS_PER_FAULT * (len(faults) + 1)
    has_episodes = any(what.startswith("episode") for what, _, _ in faults)
    write_task(
        folder,
        model,
        num_rows,
        output_dir="disk/run",
        rollout={"num_actors": num_actors},
        learner={"num_actors": num_actors},
        checkpoint={"every": 2, "keep": 1},
        cluster={"colocate": False, "health_timeout": patience, "sync_timeout": patience + 3},
        agent={"environment": "echo.py:Echo", "timeout": patience, "max_tokens": 200} if has_episodes else {},
    )
    (folder / "echo.py").write_text(ENVIRONMENT.format(folder=str(folder)))
    disk, plan = folder / "disk", folder / "faults.json"
    disk.mkdir()
    plan.write_text(json.dumps(faults))
    commands = []
    with ExitStack() as cleanup:
        if any(what == "disk" for what, _, _ in faults):
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk], check=True)
            cleanup.callback(subprocess.run, ["umount", disk])
        for _ in range(1 + sum(what in ("controller", "disk") for what, _, _ in faults)):
            commands.append(command := cleanup.enter_context(Command(folder, "-m", "benchmarks.chaos", "--controller")))
            if command.wait(timeout=1500) == 0:
                break
            (disk / "ballast").unlink(missing_ok=True)
        output = "".join(each.finish(None) for each in commands)  # fails if a process is left
        assert command.process.returncode == 0 and "Traceback" not in output, output
        assert not json.loads(plan.read_text()), "the run ended before its last fault"
        assert_whole_run(disk / "run", num_rows)
        steps = read_jsonl(disk / "run" / "metrics.jsonl")[1:]
        assert max(step["policy/logprob_gap"] for step in steps) < 1e-3
        lost = [row for row in read_jsonl(disk / "run" / "groups.jsonl") for score in row["scores"] if score is None]
        assert len(lost) <= sum(what == "episode worker" for what, _, _ in faults), "a fault cost over one episode"
    return {"num_steps": len(steps), "num_commands": len(commands), "output": output}


class Saboteur:
    """Lives in the controller, to strike at the very start of a phase: one fault at a time, on a healed cluster."""

    def __init__(self) -> None:
        self._plan = Path("faults.json")
        self._armed: tuple[Fault, int] | None = None
        self._quiet_steps = 0
        self._roles: dict[str, Any] = {}

    def install(self) -> None:
        from rayrl.cluster.engines import EngineFleet
        from rayrl.cluster.learners import LearnerGroup
        from rayrl.cluster.rewards import RewardFleet

        for owner, method in [(EngineFleet, "generate"), (RewardFleet, "score")]:
            self._wrap(owner, method)
        for method in ("send_weights", "train", "save"):
            self._wrap(LearnerGroup, method)

    def _wrap(self, owner: type, method: str) -> None:
        original = getattr(owner, method)

        async def wrapped(role: Any, *args: Any, **kwargs: Any) -> Any:
            self._roles[owner.__name__] = role
            if method == "train" and not self._armed:
                await self._arm()
            if self._armed and PHASES[self._armed[0][2]] == method:
                if self._armed[0][0] == "episode worker":
                    self._hunt = asyncio.create_task(self._strike_an_episode(self._armed[0]))
                else:
                    asyncio.get_running_loop().call_later(random.uniform(0, 0.01), self._strike, *self._armed)
                self._armed, self._quiet_steps = None, 0
            return await original(role, *args, **kwargs)

        setattr(owner, method, wrapped)

    async def _arm(self) -> None:
        self._quiet_steps += 1
        if self._quiet_steps < 3:
            return
        engines, scorers = (self._roles[name]._actors for name in ("EngineFleet", "RewardFleet"))
        while any(actor.handle is None for actor in engines + scorers):
            await asyncio.sleep(0.2)
        if not (faults := json.loads(self._plan.read_text())):
            return
        what = faults[0][0]
        handles = {"learner": self._roles["LearnerGroup"]._ranks, "reward actor": [one.handle for one in scorers]}
        pid = os.getpid()
        if what not in ("controller", "disk"):
            handle = random.choice(handles.get(what) or [one.handle for one in engines])
            pid = await handle.__ray_call__.remote(lambda _: os.getpid())
        if what == "episode workers' parent":
            pid = await handle.__ray_call__.remote(_leave_only_the_parent)
        if what == "vLLM process":
            (pid,) = (child.pid for child in psutil.Process(pid).children() if "EngineCor" in child.cmdline()[0])
        self._armed = tuple(faults[0]), pid

    async def _strike_an_episode(self, fault: Fault) -> None:
        Path("wanted").touch()
        while not (victims := list(Path().glob("victim-*"))):
            self._quiet_steps = 0
            await asyncio.sleep(0.05)
        victims[0].unlink()
        self._strike(fault, int(victims[0].name.partition("-")[2]))

    def _strike(self, fault: Fault, pid: int) -> None:
        self._plan.write_text(json.dumps(json.loads(self._plan.read_text())[1:]))
        print("fault: {} {} while {}".format(*fault), flush=True)
        if fault[0] == "disk":
            with suppress(OSError), open("disk/ballast", "wb", buffering=0) as ballast:
                while True:
                    ballast.write(bytes(1 << 20))
        else:
            os.kill(pid, signal.SIGKILL if fault[1] == "killed" else signal.SIGSTOP)


def _leave_only_the_parent(actor: Any) -> int:
    """On a rollout actor. With its idle workers gone, the parent is needed for the next episode."""
    pool = actor._episodes._pool
    for worker in list(pool._idle):
        os.kill(worker.process.pid, signal.SIGKILL)
    return pool._parents[-1].pid


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", type=int, default=3, help="how many runs share the faults")
    parser.add_argument("--controller", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    random.seed(options.seed)
    if options.controller:
        from rayrl.cli.main import main as rayrl

        Saboteur().install()
        sys.exit(rayrl(["train", "--config", "task.yaml"]))

    from tests.tiny import save_tiny_model

    faults = random.sample(FAULTS, len(FAULTS))
    rows = []
    for index in range(options.runs):
        own, num_actors = faults[index :: options.runs], 2 if index == 0 else 1

        def run(own: list[Fault] = own, num_actors: int = num_actors) -> dict[str, Any]:
            with tempfile.TemporaryDirectory() as folder:
                start = time.monotonic()
                result = survive(own, Path(folder, "task"), save_tiny_model(Path(folder, "model")), num_actors, 8)
                return result | {"seconds": time.monotonic() - start}

        result = cached(f"chaos/seed-{options.seed}-run-{index}-of-{options.runs}", run)
        listed = "; ".join("{} {} while {}".format(*fault) for fault in own)
        rows.append([f"{num_actors} + {num_actors}", listed, result["num_commands"], result["num_steps"]])
    save_table(
        "chaos",
        f"{len(FAULTS)} faults, seed {options.seed}",
        ["engines + learners", "faults, in order", "commands", "steps"],
        rows,
        "Every run finished with each prompt used once, no step missing or repeated, a log-prob gap under 1e-3 at "
        "every step, and no process left.",
    )


if __name__ == "__main__":
    main()
