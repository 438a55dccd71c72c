"""A long run of a tiny model whose tool leaks memory, files and processes, with its output in MinIO.

It samples each process's memory and the bytes sent to the store, and exits with 1 if a process of rayrl's grows.

    python -m benchmarks.soak
    python -m benchmarks.soak --steps 400    # prints the table, and does not save it
"""

import argparse
import os
import re
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks.harness import machine, save_table, table
from tests.integration.commands import rayrl, write_task
from tests.integration.object_store import faulty_s3, s3_environment
from tests.tiny_agent import CHAIN, CLOSE, OPEN, save_tiny_agent

STEPS, SETTLED, WINDOW, MAX_GROWTH = 2000, 100, 50, 0.05
TOOL = """
import os
import subprocess

LEAKED = []


def look(key: str) -> str:
    "Looks."
    LEAKED.extend([b"x" * 200_000, open(os.devnull)])
    if key == "a":
        LEAKED.append(subprocess.Popen(["sleep", "9999"], start_new_session=True))
    return key
"""
# By a part of the command line. Of several with one name, the largest counts.
OURS = {
    "ray::RolloutActor": "rollout actor",
    "ray::RewardActor": "reward actor",
    "ray::LearnerActor": "learner",
    "VLLM::EngineCor": "vLLM's process",
    "episodes.worker": "episode workers' parent",
    "reward.worker": "reward worker",
    "log_copier": "log copier",
    "output.py": "copier of the workers' output",
}
OTHERS = {"gcs_server": "Ray's head", "raylet/raylet": "Ray's node manager"}
WORKER = "episode worker, with the tool"

Sample = dict[str, Any]


def name_of(process: psutil.Process) -> str | None:
    line = " ".join(process.cmdline())
    if "episodes.worker" in line and process.parent().cmdline() == process.cmdline():
        return WORKER
    return next((name for part, name in (OTHERS | OURS).items() if part in line), None)


def sample(controller: psutil.Process) -> Sample:
    """MiB of each process's own pages. The others are libraries' code and Ray's store, which all of them map."""
    memory: dict[str, float] = {}
    processes, num_files = [controller, *controller.children(recursive=True)], 0
    for process in processes:
        with suppress(psutil.Error):
            num_files += process.num_fds()
            if name := "controller" if process is controller else name_of(process):
                usage = process.memory_info()
                memory[name] = max(memory.get(name, 0), (usage.rss - usage.shared) / 2**20)
    return {"memory": memory, "counts": {"processes": len(processes), "open files": num_files}}


def sent_to(proxy: Any) -> Counter[str]:
    sent: Counter[str] = Counter()
    for path, size in proxy.bytes_by_path.copy().items():
        if "/final/" not in path:
            sent["checkpoints" if "/checkpoints/" in path else "logs and the rest"] += size / 1e6
    return sent


def measure(folder: Path, num_steps: int) -> list[Sample]:
    """The last is taken after the run has ended."""
    write_task(
        folder,
        save_tiny_agent(folder / "model", CHAIN | {"<|assistant|>": {OPEN: 1}, CLOSE: {"</s>": 1}}),
        output_dir="s3://runs/soak",
        max_steps=num_steps,
        agent={"tools": ["tool.py:look"], "max_turns": 1},
        sampling={"mode": "off", "prompts_per_step": 1, "group_size": 2},
        reward={"functions": "coin.py:reward", "num_workers": 1},
        learner={"updates_per_step": 1},
        optim={"lr": 1e-6},  # so that it goes on calling the tool
        cluster={"colocate": False},
        log={"every": 5},
    )
    (folder / "tool.py").write_text(TOOL)
    (folder / "coin.py").write_text("def reward(token_ids):\n    return float(sum(token_ids) % 5)\n")
    os.environ.update(s3_environment())
    samples, start = [], time.monotonic()
    with faulty_s3(folder / "store") as (bucket, proxy), rayrl(folder, "train", "--config", "task.yaml") as command:
        controller, step = psutil.Process(command.process.pid), 0
        while command.process.poll() is None:
            if step < (step := int([0, *re.findall(r"^step (\d+)/", command.output, re.MULTILINE)][-1])) < num_steps:
                samples.append(sample(controller) | {"step": step, "sent": sent_to(proxy)})
                size = samples[-1]["memory"].get("controller", 0)
                print(
                    f"step {step} after {time.monotonic() - start:.0f} s, controller {size:.0f} MiB",
                    end="\r",
                    flush=True,
                )
            time.sleep(0.25)
        assert "Restarting" not in (output := command.finish()), output  # it fails if a process is left
        files = bucket.fs.du(bucket.path, total=False)
        logs = sum(size for path, size in files.items() if "/checkpoints/" not in path and "/final/" not in path) / 1e6
        return [
            *samples,
            {"step": num_steps, "sent": sent_to(proxy), "logs": logs, "seconds": time.monotonic() - start},
        ]


def levels(samples: list[Sample], kind: str, name: str) -> list[float]:
    """Medians over windows of steps, once the run has settled."""
    windows: dict[int, list[float]] = {}
    for one in samples:
        if one["step"] >= SETTLED and name in one.get(kind, ()):
            windows.setdefault(one["step"] // WINDOW, []).append(one[kind][name])
    return list(map(median, windows.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS, help=f"at least {SETTLED + 2 * WINDOW}")
    num_steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as folder:
        samples = measure(Path(folder), num_steps)

    ours, rows, grown = ["controller", *OURS.values(), WORKER], [], []
    lines = [
        *(("memory", name) for name in [*ours, *OTHERS.values()]),
        ("counts", "processes"),
        ("counts", "open files"),
    ]
    for kind, name in lines:
        first, *_, last = found = levels(samples, kind, name)
        growth = max(found) / first - 1
        label = f"{name}, MiB" if kind == "memory" else f"{name}, in all"
        rows.append([label, f"{first:.0f}", f"{last:.0f}", f"{growth:+.1%}"])
        grown += [name] * (name in ours and growth > MAX_GROWTH)

    marks = [num_steps // 10, num_steps // 2, num_steps]
    sent = [next((one for one in samples if one["step"] >= mark + WINDOW / 2), samples[-1])["sent"] for mark in marks]
    series = {kind: [one[kind] for one in sent] for kind in sent[-1]} | {"all": [one.total() for one in sent]}
    sent_table = table(
        ["MB sent to the store", *(f"by step {mark:,}" for mark in marks), "for ten times the steps"],
        [
            [kind, *(f"{size:.2f}" for size in sizes), f"{sizes[-1] / sizes[0]:.1f} times"]
            for kind, sizes in series.items()
        ],
    )
    header = ["", f"after step {SETTLED}", "at the end", "largest growth"]
    notes = (
        f"Each figure is a median over {WINDOW} steps. Every call of the tool leaks 200 KB and a file, and half of "
        f"them a process.\n\n{sent_table}\n\nA checkpoint is saved every 50 steps; `final/` is not counted. The logs "
        f"end at {samples[-1]['logs']:.1f} MB; each is sent whole again when it has doubled. The run "
        f"took {samples[-1]['seconds'] / 60:.0f} minutes, and left no process. {machine()}"
    )
    if num_steps == STEPS:
        save_table("soak", f"{STEPS:,} steps with a tool that leaks", header, rows, notes)
    else:
        print(table(header, rows), notes, sep="\n\n")
    sys.exit(f"Grown by over {MAX_GROWTH:.0%}: {', '.join(grown)}" if grown else 0)


if __name__ == "__main__":
    main()
