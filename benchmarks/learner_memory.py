"""The learner's peak memory as the tokens per step grow tenfold.

    python -m benchmarks.learner_memory [--model NAME] [--prompts 9]

Each size runs in a new process, on one rank, with random tokens, so that only a group's prompt is shared. The figure
is the process's peak resident memory on CPU, and torch's peak allocation on a GPU. Finished sizes are not run again.
"""

import argparse
import itertools
import multiprocessing
import os
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from statistics import fmean

import numpy as np

from benchmarks.harness import MODEL, cached, machine, save_bars, save_table, spread
from rayrl.config.loading import load_config
from rayrl.device import CPU, GPU
from rayrl.records import Completion, Prompt, ScoredGroup
from rayrl.sessions.wiring import LEARNER_ALLOCATOR

PROMPT_TOKENS, GROUP_SIZE, NEW_TOKENS = 40, 8, 24
REPEATS = 3


def random_group(number: int, vocabulary: int) -> ScoredGroup:
    rng = np.random.default_rng(number)
    prompt = Prompt(number, 0, tuple(rng.integers(vocabulary, size=PROMPT_TOKENS).tolist()), "", "")
    rows = rng.integers(vocabulary, size=(GROUP_SIZE, NEW_TOKENS), dtype=np.int32)
    completions = tuple(
        Completion(row, np.full(NEW_TOKENS, -15, np.float32), np.ones(NEW_TOKENS, bool)) for row in rows
    )
    rewards = tuple(float(i % 2) for i in range(GROUP_SIZE))
    return ScoredGroup(prompt, completions, rewards, rewards)


def measure(model: str, prompts: int) -> dict[str, float]:
    os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0", GLOO_SOCKET_IFNAME="lo")
    import torch

    from tests.integration.local_session import LocalSession

    device = GPU if torch.cuda.is_available() else CPU
    with tempfile.TemporaryDirectory() as folder:
        torch.distributed.init_process_group(device.collective, f"file://{folder}/store", world_size=1, rank=0)
        options = {"model.name": model, "model.dtype": device.fastest_dtype, "learner.zero_stage": 0}  # as on one rank
        run = LocalSession(load_config(None, options | {"learner.updates_per_step": 1}), device)
        vocabulary = run.learner.backend.model.config.vocab_size
        metrics = run.train([random_group(number, vocabulary) for number in range(prompts)], lr=1e-6)
        torch.distributed.destroy_process_group()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if device is GPU else resident
    return {"tokens": metrics["train/tokens_computed"], "peak_mib": peak / 2**20}


def measure_in_new_process(model: str, prompts: int) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, model, prompts).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--prompts", type=int, default=9, help="groups in the smaller step")
    arguments = parser.parse_args()
    os.environ.update(LEARNER_ALLOCATOR)  # the allocator's settings in a real learner

    results: dict[int, list[dict]] = {arguments.prompts: [], 10 * arguments.prompts: []}
    for repeat, prompts in itertools.product(range(REPEATS), results):
        name = f"learner_memory/{arguments.model.replace('/', '--')}-{prompts}-{repeat}"
        results[prompts].append(cached(name, partial(measure_in_new_process, arguments.model, prompts)))
    peaks = {prompts: [run["peak_mib"] for run in runs] for prompts, runs in results.items()}
    rows = [[prompts, f"{runs[0]['tokens']:.0f}", spread(peaks[prompts], ".0f")] for prompts, runs in results.items()]
    header = ["prompts per step", "tokens computed", "peak memory (MiB)"]
    small, large = map(fmean, peaks.values())
    notes = (
        f"Change: {large / small - 1:+.1%}. Means and ranges over {REPEATS} processes of one step each: on a CPU the "
        f"heap's layout, and so the peak, differs from one to the next. {machine()}"
    )
    save_bars("learner_memory", "peak MiB", {f"{prompts} prompts": values for prompts, values in peaks.items()})
    save_table("learner_memory", "The learner's peak memory", header, rows, notes)


if __name__ == "__main__":
    main()
