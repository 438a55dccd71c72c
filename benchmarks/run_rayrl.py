"""One measured rayrl run, for `harness.run_module`. Its steps' `seconds` count from the launch."""

import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np

import rayrl
from benchmarks.harness import serve
from rayrl.cluster.learners import LearnerWorkerGroup
from rayrl.runs.jsonl import read_rows


def measure(folder: Path, started: float, options: dict[str, Any]) -> dict[str, Any]:
    target, recipe = options.pop("target", None), options.pop("recipe", "quickstart")
    keep_model = options.pop("keep_model", False)
    advantage = None if options.pop("learn", True) else np.zeros_like  # the learner then skips every group
    steps: list[dict[str, float]] = []

    transfers: list[float] = []
    send_weights = LearnerWorkerGroup.send_weights

    async def timed_send(*args: Any) -> None:
        start = time.perf_counter()
        await send_weights(*args)
        transfers.append(time.perf_counter() - start)

    LearnerWorkerGroup.send_weights = timed_send

    def note(step: int, metrics: dict[str, float]) -> bool:
        steps.append({"step": step, "seconds": time.time() - started, "transfer": transfers[-1], **metrics})
        return target is not None and metrics.get("eval/accuracy", 0) >= target

    config = rayrl.load_config(recipe, {"output_dir": str(folder / "run"), **options})
    result = rayrl.train(config, advantage=advantage, callbacks=[note])
    if not keep_model:
        shutil.rmtree(result.final_dir)
    return {"steps": steps, "last": result.metrics, "groups": list(read_rows(folder / "run" / "groups.jsonl"))}


if __name__ == "__main__":
    serve(measure)
