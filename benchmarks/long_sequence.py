"""A rank's activation memory on one sequence of 16,384 tokens, with one and two sequence ranks.

    python -m benchmarks.long_sequence

The model has random weights, four layers of Qwen2.5-0.5B's shape and 32,000 words. The figure is how far memory rises
in a step, after a short one has set up the optimizer: resident memory on CPU, and torch's allocation on a GPU.
"""

import itertools
import multiprocessing
import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from transformers import Qwen2Config, Qwen2ForCausalLM

from benchmarks.harness import cached, machine, save_table, spread
from rayrl.config.loading import load_config
from rayrl.device import CPU, GPU
from tests.integration.local_session import LocalSession

TOKENS, VOCABULARY, REPEATS = 16_384, 32_000, 2
SIZES = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2}


def memory_mib(peak: bool) -> float:
    """Asking for the present value starts a new peak."""
    if torch.cuda.is_available():
        if not peak:
            torch.cuda.reset_peak_memory_stats()
        return torch.cuda.max_memory_allocated() / 2**20
    if not peak:
        Path("/proc/self/clear_refs").write_text("5")
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def on_rank(folder: str, width: int, checkpointing: bool, rank: int) -> dict[str, float]:
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(width), LOCAL_RANK="0", CUDA_VISIBLE_DEVICES=str(rank))
    device = GPU if torch.cuda.is_available() else CPU
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // width))
    torch.distributed.init_process_group(device.collective, f"file://{folder}/store", world_size=width, rank=rank)
    learner_options = {"zero_stage": 0, "sequence_parallel": width, "gradient_checkpointing": checkpointing}
    model = {"name": folder, "dtype": device.fastest_dtype}
    run = LocalSession(load_config(None, {"algo": "sft", "model": model, "learner": learner_options}), device)
    for length in (64, TOKENS):
        batch = run.load([{"token_ids": [1, *np.random.default_rng(0).integers(VOCABULARY, size=length).tolist()]}])
        before, began = memory_mib(peak=False), time.monotonic()
        run.forward_backward(batch)
        run.optim_step(1e-6)
        run.end_step()
    found = {"mib": memory_mib(peak=True) - before, "seconds": time.monotonic() - began}
    torch.distributed.destroy_process_group()
    return found


def measure(width: int, checkpointing: bool) -> dict[str, float]:
    """Of the rank that takes most."""
    with tempfile.TemporaryDirectory() as folder:
        Qwen2ForCausalLM(Qwen2Config(vocab_size=VOCABULARY, num_hidden_layers=4, **SIZES)).save_pretrained(folder)
        with ProcessPoolExecutor(width, multiprocessing.get_context("spawn")) as ranks:
            found = list(ranks.map(partial(on_rank, folder, width, checkpointing), range(width)))
    return max(found, key=lambda own: own["mib"])


def main() -> None:
    # With a fixed threshold glibc returns each freed tensor at once, so that resident memory is what is in use.
    os.environ.update(MALLOC_MMAP_THRESHOLD_="65536", GLIBC_TUNABLES="glibc.malloc.hugetlb=1", GLOO_SOCKET_IFNAME="lo")
    rows, alone = [], 0.0
    for checkpointing, width in itertools.product((False, True), (1, 2)):
        name = f"long_sequence/{width}-{checkpointing}"
        runs = [cached(f"{name}-{repeat}", partial(measure, width, checkpointing)) for repeat in range(REPEATS)]
        sizes, seconds = ([run[key] for run in runs] for key in ("mib", "seconds"))
        alone = fmean(sizes) if width == 1 else alone
        ratio = f"{fmean(sizes) / alone:.2f}"
        rows.append(["on" if checkpointing else "off", width, spread(sizes, ".0f"), ratio, spread(seconds, ".0f")])
    header = ["gradient checkpointing", "sequence ranks", "a rank's activations (MiB)", "over one rank", "seconds"]
    notes = f"Means and ranges over {REPEATS} runs, of the rank that took most. The ranks share the cores. {machine()}"
    save_table("long_sequence", f"Activation memory on one sequence of {TOKENS:,} tokens", header, rows, notes)


if __name__ == "__main__":
    main()
