"""What the device can do: vLLM alone on rayrl's requests, and a large matrix product."""

import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu.workload import GROUP_SIZE, Workload
from benchmarks.harness import serve
from rayrl.seeds import derive_seed

CPU_ENGINE = {
    "enforce_eager": True,
    "block_size": 32,
    "enable_chunked_prefill": False,
    "kv_cache_memory_bytes": 1 << 30,
}


def matmul_flops(work: Workload) -> float:
    """The best of ten, per second."""
    size, rates = 8192 if work.device == "cuda" else 2048, []
    matrix = torch.randn(size, size, device=work.device, dtype=getattr(torch, work.dtype))
    for _ in range(10):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        rates.append(2 * size**3 / (time.perf_counter() - start))
    return max(rates)


def measure(folder: Path, started: float, options: dict[str, Any]) -> dict[str, Any]:
    from vllm import LLM, SamplingParams

    work = Workload(**options["workload"])
    llm = LLM(
        options["model"],
        dtype=work.dtype,
        max_model_len=work.max_tokens,
        logprobs_mode="processed_logprobs",
        **(CPU_ENGINE if work.device == "cpu" else {"gpu_memory_utilization": 0.8}),
    )
    steps = []
    for step in range(work.num_steps + 1):
        prompts = [{"prompt_token_ids": ids} for ids in work.prompts(step)]
        shared = {"n": GROUP_SIZE, "max_tokens": work.completion_tokens, "logprobs": 0, "detokenize": False}
        requests = [SamplingParams(seed=derive_seed(step, row), **shared) for row in range(len(prompts))]
        start = time.perf_counter()
        outputs = llm.generate(prompts, requests, use_tqdm=False)
        tokens = sum(len(one.token_ids) for output in outputs for one in output.outputs)
        steps.append({"generate": time.perf_counter() - start, "tokens": tokens})
    return {"steps": steps[1:], "matmul_flops": matmul_flops(work)}


if __name__ == "__main__":
    serve(measure)
