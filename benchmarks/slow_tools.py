"""A step of 256 episodes whose tool sleeps for a long-tailed time, in rayrl and in TRL.

A tiny model is wired to make one call a turn. Both trainers run the same environment class, and draw the same sleeps.
"""

import asyncio
import random
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.harness import WORK, machine, run_module, save_table, serve, spread

NUM_EPISODES, NUM_CALLS = 256, 4
ROWS = [{"prompt": [{"role": "user", "content": f"Task {row}."}], "row": row} for row in range(NUM_EPISODES // 8)]


def sleeps(row: int, place: int) -> list[float]:
    """Log-normal: half are under 0.15 s, and one in a hundred is over 5 s."""
    rng = random.Random(f"{row} {place}")
    return [min(20.0, rng.lognormvariate(-1.9, 1.5)) for _ in range(NUM_CALLS)]


def environment(tool: str, folder: Path) -> type:
    """`tool` is `sync`, `async` or `instant`."""

    class Base:
        def reset(self, row: int, **_: Any) -> None:
            with (folder / f"row-{row}").open("ab", buffering=0) as file:  # a count that all processes share
                file.write(b".")
                self._left, self._keys = sleeps(row, file.tell() % 8), ""

        def get_reward(self) -> float:
            return float(self._keys.count("a"))

        def _next(self, key: str) -> float:
            self._keys += key
            seconds = self._left.pop() if self._left and tool != "instant" else 0.0
            with (folder / "sleeps").open("a") as file:
                file.write(f"{time.time()} {seconds}\n")
            return seconds

    class Sync(Base):
        def look(self, key: str) -> str:
            """Opens a door.

            Args:
                key: The door's letter.
            """
            time.sleep(self._next(key))
            return "dust"

    class Async(Base):
        async def look(self, key: str) -> str:
            """Opens a door.

            Args:
                key: The door's letter.
            """
            await asyncio.sleep(self._next(key))
            return "dust"

    return Async if tool == "async" else Sync


def sleeps_since(start: float, folder: Path) -> dict[str, float]:
    rows = [list(map(float, line.split())) for line in (folder / "sleeps").read_text().splitlines()]
    return {"slept": sum(seconds for at, seconds in rows if at >= start)}


def measure(folder: Path, started: float, options: dict[str, Any]) -> dict[str, Any]:
    import rayrl

    steps = []
    settings = {
        "algo": "grpo",
        "model": {"name": options["model"], "dtype": "float32"},
        "output_dir": str(folder / "run"),
        "max_steps": options["steps"],
        "data.max_prompt_tokens": 64,
        "agent": {"max_turns": NUM_CALLS + 1, "max_tokens": 400},
        "sampling": {"prompts_per_step": len(ROWS), "max_staleness": 0, "max_new_tokens": 16},
    }

    def note(step: int, metrics: dict[str, float]) -> None:
        if step:
            steps.append(metrics | sleeps_since(time.time() - metrics["time/step"] - 0.2, folder))

    rayrl.train(
        rayrl.load_config(None, settings),
        dataset=ROWS,
        environment=environment(options["tool"], folder),
        callbacks=[note],
    )
    return {"steps": steps}


def main() -> None:
    from tests.tiny_agent import CHAIN, CLOSE, OPEN, THINK, save_tiny_agent

    model = save_tiny_agent(WORK / "slow_tools" / "model", CHAIN | {THINK: {OPEN: 1}, CLOSE: {"</s>": 1}})
    runs = [
        ("rayrl", "instant", 4),
        ("rayrl", "sync", 4),
        ("rayrl", "async", 4),
        ("TRL", "instant", 3),
        ("TRL", "async", 3),
        ("TRL", "sync", 1),
    ]
    modules = {"rayrl": "benchmarks.slow_tools", "TRL": "benchmarks.run_trl_tools"}
    steps = {}
    for trainer, tool, count in runs:
        found = run_module(
            f"slow_tools/{trainer}-{tool}", modules[trainer], {"model": model, "tool": tool, "steps": count}
        )
        steps[trainer, tool] = found["steps"][count > 1 :]
    times = {key: [step["time/step"] for step in own] for key, own in steps.items()}
    slowest = max(sum(sleeps(row, place)) for row in range(len(ROWS)) for place in range(8))
    bound = max(slowest, fmean(times["rayrl", "instant"]))
    rows = [
        [
            trainer,
            tool,
            spread([step["slept"] for step in steps[trainer, tool]], ".0f"),
            spread(seconds),
            f"{fmean(seconds) / bound:.2f}" if tool != "instant" else "",
            f"{fmean(times['rayrl', tool]) / fmean(seconds):.2f}" if trainer == "TRL" else "",
        ]
        for (trainer, tool), seconds in times.items()
    ]
    header = ["trainer", "tool", "seconds slept, in all", "seconds a step", "over the bound", "rayrl's over this"]
    notes = (
        f"Each episode sleeps in {NUM_CALLS} calls, and the slowest for {slowest:.1f} s in all. The bound is the "
        "larger of that and rayrl's step with an instant tool. A first step is left out, but for TRL with the sync "
        f"tool, whose calls run one after another. {machine()}"
    )
    save_table("slow_tools", f"A step of {NUM_EPISODES} episodes with a slow tool", header, rows, notes)


if __name__ == "__main__":
    serve(measure) if sys.argv[1:] else main()
