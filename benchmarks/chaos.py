"""Injects seeded faults into real runs of a tiny model, and checks that each run ends whole.

    unshare --mount --map-root-user python -m benchmarks.chaos
    python -m benchmarks.chaos --only "scored group" "vLLM process killed" --runs 1
    python -m benchmarks.chaos --only learner --loop examples/loop_grpo.py:grpo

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
import zlib
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil

from benchmarks.harness import RESULTS, cached, save_table
from tests.integration.commands import Command, assert_whole_run, read_jsonl, write_task
from tests.integration.object_store import faulty_s3, s3_environment
from tests.integration.ray_nodes import lost_object
from tests.tiny import save_tiny_model, tiny_tokenizer
from tests.tiny_agent import APPENDS, CHAIN, CLOSE, OPEN, THINK, save_tiny_agent

Fault = tuple[str, str, str]  # what, how, when

PHASES = {"generating": "generate", "broadcasting": "send_weights", "training": "forward_backward", "saving": "save"}
ACTORS = ("rollout actor", "reward actor", "learner")
TOOL_FAULTS = ("leaking", "printing without end", "returning 50 MB")
OUTAGE_SECONDS = {"answering 503": 20, "silent": 20}  # one save fails, and the next does not
GIVEN_UP = ("rollout actor", "given up", "generating")  # it needs another engine, to go on meanwhile
FAULTS: list[Fault] = [
    *itertools.product(ACTORS, ("killed", "frozen"), PHASES),
    GIVEN_UP,
    ("vLLM process", "killed", "generating"),
    *itertools.product(["vLLM process"], ("killed", "frozen"), ["broadcasting"]),
    *itertools.product(["scored groups"], ["lost"], ("training", "saving")),
    *itertools.product(["tool"], TOOL_FAULTS, ["generating"]),
    ("tool call", "nested 600 deep", "generating"),
    *itertools.product(("episode worker", "episode workers' parent"), ("killed", "frozen"), ["generating"]),
    ("disk", "full", "saving"),
    *itertools.product(["store"], OUTAGE_SECONDS, ["saving"]),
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
TOOL = """
import os
import subprocess
from pathlib import Path

LEAKED = []


def look(key: str) -> str:
    "Looks."
    try:  # if a fault is wanted, one call commits it
        fault = Path({folder!r}, "wanted").rename(Path({folder!r}, f"victim-{{os.getpid()}}")).read_text()
    except FileNotFoundError:
        return key
    if fault == "leaking":
        daemons = [subprocess.Popen(["sleep", "9999"], start_new_session=True) for _ in range(10)]
        LEAKED.extend([b"x" * 500_000_000, daemons, *(open(os.devnull) for _ in range(500))])
    while fault == "printing without end":
        print("x" * 1000)
    return "x " * 25_000_000 if fault == "returning 50 MB" else key
"""
MAX_LOG_BYTES = 10_000_000


def describe(fault: Fault) -> str:
    return "{} {} while {}".format(*fault)


def save_model(folder: Path, faults: list[Fault]) -> str:
    """Faults of tools need a model that calls them. A few of its calls may be nested too deep to be read."""
    if not any(what.startswith("tool") for what, _, _ in faults):
        return save_tiny_model(folder)
    chain, spare = CHAIN | {THINK: {OPEN: 0.5, "he": 0.5}, "he": {"llo": 0.5, "i": 0.5}, "i": {"</s>": 1}}, "<unused0>"
    if any(what == "tool call" for what, _, _ in faults):
        chain |= {THINK: {OPEN: 0.45, spare: 0.05, "he": 0.5}, spare: {"</s>": 1}}
    save_tiny_agent(folder, chain)
    nested = OPEN.removesuffix('"') + "[" * 600 + "]" * 600 + CLOSE.removeprefix('"')
    tokenizer = tiny_tokenizer([THINK, OPEN, CLOSE, nested])  # in the place of `spare`
    tokenizer.chat_template = APPENDS
    tokenizer.save_pretrained(folder)
    return str(folder)


def write_run(
    faults: list[Fault], folder: Path, model: str, num_actors: int, patience: float = 20, **options: Any
) -> int:
    """Writes the task that these faults need, with further `options`. Returns its number of rows."""
    num_rows = ROWS_PER_FAULT * (len(faults) + 1)
    kinds, episodes = Counter(what for what, _, _ in faults), {}
    if kinds["tool"] or kinds["tool call"]:
        episodes = {
            "agent": {"tools": ["tool.py:look"], "timeout": patience, "max_turns": 3, "max_observation_tokens": 64},
            "optim": {"lr": 1e-6},  # so that it goes on calling them
        }
    elif any(what.startswith("episode") for what in kinds):
        episodes = {"agent": {"environment": "echo.py:Echo", "timeout": patience, "max_tokens": 200}}
    write_task(
        folder,
        model,
        num_rows,
        output_dir="s3://runs/run" if kinds["store"] else "disk/run",
        rollout={"num_actors": num_actors},
        learner={"num_actors": num_actors},
        checkpoint={"every": 2, "keep": 1},
        log={"groups_per_step": 4},
        cluster={"colocate": False, "health_timeout": patience, "sync_timeout": patience + 3},
        **episodes,
        **options,
    )
    (folder / "echo.py").write_text(ENVIRONMENT.format(folder=str(folder)))
    (folder / "tool.py").write_text(TOOL.format(folder=str(folder)))
    (folder / "disk").mkdir()
    return num_rows


def survive(
    faults: list[Fault], folder: Path, model: str, num_actors: int, patience: float = 20, **options: Any
) -> dict[str, Any]:
    """One run that meets these faults in turn. Like a job scheduler, it repeats the command until the run ends."""
    num_rows = write_run(faults, folder, model, num_actors, patience, **options)
    kinds, disk, plan = Counter(what for what, _, _ in faults), folder / "disk", folder / "faults.json"
    plan.write_text(json.dumps(faults))
    commands = []
    with ExitStack() as cleanup:
        if kinds["disk"]:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk], check=True)
            cleanup.callback(subprocess.run, ["umount", disk])
        if kinds["store"]:
            cleanup.enter_context(patch.dict(os.environ, s3_environment(), RAYRL_STORAGE_TIMEOUT="15"))
            bucket, proxy = cleanup.enter_context(faulty_s3(folder / "store"))
            proxy.fault = partial(outage, folder / "outage")
        for _ in range(1 + kinds["controller"] + kinds["disk"]):
            commands.append(command := cleanup.enter_context(Command(folder, "-m", "benchmarks.chaos", "--controller")))
            if command.wait(timeout=1500) == 0:
                break
            (disk / "ballast").unlink(missing_ok=True)
        output = "".join(each.finish(None) for each in commands)  # fails if a process is left
        assert command.process.returncode == 0 and ("Traceback" not in output or kinds["tool call"]), output
        assert not json.loads(plan.read_text()), "the run ended before its last fault"
        if kinds["store"]:
            (folder / "outage").unlink()
            bucket.fs.get(f"{bucket.path.rstrip('/')}/run", str(disk / "run"), recursive=True)
        assert_whole_run(disk / "run", num_rows)
        num_steps = check_costs(disk / "run", output, kinds)
    return {"num_steps": num_steps, "num_commands": len(commands), "output": output}


def outage(switch: Path, *_: str) -> str | None:
    """What the store's proxy does with a request. An outage begins when the file is written."""
    with suppress(FileNotFoundError, KeyError):
        kind = switch.read_text()
        if (left := switch.stat().st_mtime + OUTAGE_SECONDS[kind] - time.time()) > 0:
            time.sleep(left if kind == "silent" else 0)
            return "503"
    return None


def check_costs(run: Path, output: str, kinds: Counter[str]) -> int:
    """Each fault cost no more than it had to. Returns the number of steps."""
    steps = read_jsonl(run / "metrics.jsonl")[1:]
    # A step whose tokens are all stale has only the canary's gap.
    assert max(max(step["policy/probe_gap"], step.get("policy/logprob_gap", 0)) for step in steps) < 1e-3
    num_blamed, num_hit = output.count("blamed: "), sum(kinds[what] for what in (*ACTORS, "vLLM process"))
    assert num_blamed <= num_hit, f"{num_hit} actors were hit, and {num_blamed} were blamed\n{output}"
    assert not kinds["scored groups"] or "are generated again" in output, output
    assert sum(log.stat().st_size for log in run.glob("logs/*")) < MAX_LOG_BYTES
    if kinds["tool call"]:
        assert "[" * 600 in (run / "samples.jsonl").read_text(), "the model never wrote the nested call"
    else:
        lost = [row for row in read_jsonl(run / "groups.jsonl") for score in row["scores"] if score is None]
        assert len(lost) <= kinds["episode worker"] + kinds["tool"], "a fault cost over one episode"
    return len(steps)


class Saboteur:
    """Lives in the controller, to strike at the very start of a phase: one fault at a time, on a healed cluster."""

    def __init__(self) -> None:
        self._plan = Path("faults.json")
        self._armed: tuple[Fault, int] | None = None
        self._quiet_steps = 0
        self._parts: dict[str, Any] = {}
        self._gone: set[Any] = set()  # references to scored groups
        self._nothing: Any = None  # what Ray is asked for in their place

    def install(self) -> None:
        from rayrl.cluster import rewards, supervision
        from rayrl.cluster.engines import EngineWorkerGroup
        from rayrl.cluster.learners import LearnerWorkerGroup
        from rayrl.cluster.rewards import RewardWorkerGroup
        from rayrl.sessions.buffer import RolloutBuffer

        count_restart = supervision.Supervisor.count_restart
        read, split = rewards.read_group, RewardWorkerGroup.split_tokens

        def blame(supervisor: Any, name: str, reason: object) -> None:
            print(f"blamed: {name}", flush=True)
            count_restart(supervisor, name, reason)

        def as_stored(group: Any) -> Any:
            return self._nothing if group in self._gone else group

        rewards.read_group = lambda group, timeout: read(as_stored(group), timeout)
        RewardWorkerGroup.split_tokens = lambda own, groups, *args: split(own, list(map(as_stored, groups)), *args)
        supervision.Supervisor.count_restart, supervision.FIRST_RETRY_SECONDS = blame, 5
        for owner, method in [
            (EngineWorkerGroup, "generate"),
            (RewardWorkerGroup, "score"),
            (RolloutBuffer, "next_batch"),
        ]:
            self._wrap(owner, method)
        for method in ("load_batch", "forward_backward", "send_weights", "save"):
            self._wrap(LearnerWorkerGroup, method)

    def _wrap(self, owner: type, method: str) -> None:
        original = getattr(owner, method)

        async def wrapped(part: Any, *args: Any, **kwargs: Any) -> Any:
            self._parts[owner.__name__] = part
            if method == "load_batch" and not self._armed:
                await self._arm()
            if self._armed and PHASES[self._armed[0][2]] == method:
                if self._armed[0][0] in ("episode worker", "tool"):
                    self._hunt = asyncio.create_task(self._strike_an_episode(self._armed[0]))
                elif self._armed[0][0] == "scored groups":
                    self._hunt = asyncio.create_task(self._lose_groups(self._armed[0]))
                else:
                    asyncio.get_running_loop().call_later(random.uniform(0, 0.01), self._strike, *self._armed)
                self._armed, self._quiet_steps = None, 0
            return await original(part, *args, **kwargs)

        setattr(owner, method, wrapped)

    async def _arm(self) -> None:
        self._quiet_steps += 1
        if self._quiet_steps < 3:
            return
        engines, scorers = (self._parts[name]._actors for name in ("EngineWorkerGroup", "RewardWorkerGroup"))
        while any(actor.handle is None for actor in engines + scorers):
            await asyncio.sleep(0.2)
        while await asyncio.to_thread(outage, Path("outage")):
            await asyncio.sleep(0.2)
        if not (faults := json.loads(self._plan.read_text())):
            return
        what = faults[0][0]
        handles = {"learner": self._parts["LearnerWorkerGroup"]._ranks, "reward actor": [one.handle for one in scorers]}
        pid = os.getpid()
        if what == "scored groups" and self._nothing is None:
            self._nothing = await asyncio.to_thread(lost_object)
        if what in (*ACTORS, "vLLM process", "episode workers' parent"):
            handle = random.choice(handles.get(what) or [one.handle for one in engines])
            pid = await handle.__ray_call__.remote(lambda _: os.getpid())
        if what == "episode workers' parent":
            pid = await handle.__ray_call__.remote(_leave_only_the_parent)
        if what == "vLLM process":
            (pid,) = (child.pid for child in psutil.Process(pid).children() if "EngineCor" in child.cmdline()[0])
        self._armed = tuple(faults[0]), pid

    async def _strike_an_episode(self, fault: Fault) -> None:
        Path("draft").write_text(fault[1])
        Path("draft").rename("wanted")
        while not (victims := list(Path().glob("victim-*"))):
            self._quiet_steps = 0
            await asyncio.sleep(0.05)
        await asyncio.sleep(0.5)  # for it to read the file
        victims[0].unlink()
        self._strike(fault, int(victims[0].name.partition("-")[2]))

    async def _lose_groups(self, fault: Fault) -> None:
        buffer = self._parts["RolloutBuffer"]
        while not buffer.scheduler.waiting:
            self._quiet_steps = 0
            await asyncio.sleep(0.01)
        self._gone.update(buffer.kept.values())
        self._strike(fault, 0)

    def _strike(self, fault: Fault, pid: int) -> None:
        self._plan.write_text(json.dumps(json.loads(self._plan.read_text())[1:]))
        print(f"fault: {describe(fault)}", flush=True)
        if fault == GIVEN_UP:
            engines = self._parts["EngineWorkerGroup"]
            engines._supervisor.use_up_restarts((victim := engines._actors[-1]).name)
            victim.fail(victim.handle, "it was chosen")
        elif fault[0] == "store":
            Path("outage").write_text(fault[1])
        elif fault[0] == "disk":
            with suppress(OSError), open("disk/ballast", "wb", buffering=0) as ballast:
                while True:
                    ballast.write(bytes(1 << 20))
        elif fault[1] in ("killed", "frozen"):
            os.kill(pid, signal.SIGKILL if fault[1] == "killed" else signal.SIGSTOP)


def _leave_only_the_parent(actor: Any) -> int:
    """On a rollout actor. With its idle workers gone, the parent is needed for the next episode."""
    pool = actor._episodes._pool
    for worker in list(pool._idle):
        os.kill(worker.process.pid, signal.SIGKILL)
    return pool._parents[-1].pid


def share_out(faults: list[Fault], num_runs: int) -> list[tuple[list[Fault], int]]:
    """Each run's faults, and its number of engines and of learners. Tools and the store get a run each."""
    apart = [[fault for fault in faults if fault[0].startswith(kind)] for kind in ("tool", "store")]
    rest = sorted((fault for fault in faults if not any(fault in own for own in apart)), key=GIVEN_UP.__ne__)
    runs = [*(rest[index::num_runs] for index in range(num_runs)), *apart]
    return [(own, 2 if index == 0 else 1) for index, own in enumerate(runs) if own]


def save_result(newest: list[Any]) -> None:
    """An earlier run stays in the table until all its faults have been met again, under the same loop."""
    earlier = [line.strip("| ").split(" | ") for line in (RESULTS / "chaos.md").read_text().splitlines() if "|" in line]
    rows: list[list[Any]] = []
    met: set[tuple[str, str]] = set()  # each fault, with its loop
    for row in [newest, *reversed(earlier[2:])]:
        if not met.issuperset(faults := [(fault, row[-1]) for fault in row[1].split("; ")]):
            rows = [row, *rows]
            met.update(faults)
    save_table(
        "chaos",
        f"{len(dict(met))} faults",
        ["engines + learners", "faults, in order", "commands", "steps", "seed", "loop"],
        rows,
        "Every run finished with each prompt used once, no step missing or repeated, a log-prob gap under 1e-3 at "
        "every step, and no process left.",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", type=int, default=3, help="how many runs share the faults")
    parser.add_argument("--patience", type=float, default=8, help="seconds until an actor counts as hung")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORDS", help="faults whose name holds any of these")
    parser.add_argument("--loop", metavar="FILE:NAME", help="a loop to run under --algo grpo, in place of the built-in")
    parser.add_argument("--controller", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    random.seed(options.seed)
    if options.controller:
        from rayrl.cli.main import main as rayrl

        Saboteur().install()
        sys.exit(rayrl(["train", "--config", "task.yaml"]))

    if not (chosen := [fault for fault in FAULTS if any(words in describe(fault) for words in options.only)]):
        parser.error("no fault is named so. They are:\n" + "\n".join(map(describe, FAULTS)))
    commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=RESULTS, text=True).strip()
    loop = {"algo": "grpo", "loop": os.path.abspath(options.loop)} if options.loop else {}
    for own, num_actors in share_out(random.sample(chosen, len(chosen)), options.runs):

        def run(own: list[Fault] = own, num_actors: int = num_actors) -> dict[str, Any]:
            with tempfile.TemporaryDirectory() as folder:
                model = save_model(Path(folder, "model"), own)
                return survive(own, Path(folder, "task"), model, num_actors, options.patience, **loop)

        listed = "; ".join(map(describe, own))
        result = cached(f"chaos/{commit}-{options.seed}-{zlib.crc32(f'{listed} {options.loop}'.encode()):08x}", run)
        counts = result["num_commands"], result["num_steps"]
        save_result([f"{num_actors} + {num_actors}", listed, *counts, options.seed, options.loop or "built-in"])


if __name__ == "__main__":
    main()
