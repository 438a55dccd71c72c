"""The steps of TRL's GRPOTrainer with colocated vLLM."""

import functools
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.gpu.vllm_side import CPU_ENGINE
from benchmarks.gpu.workload import GROUP_SIZE, LR, Workload, reward
from benchmarks.harness import serve

MICRO_BATCH = 16  # completions


def let_trl_use_vllm_on_cpu() -> None:
    """TRL has no options for vLLM's CPU backend, and cannot load weights into the layers that it has repacked."""
    from trl.generation import vllm_generation
    from vllm.model_executor.layers import utils

    def keep_plain(layer: Any, *_: Any, **__: Any) -> None:
        layer.cpu_linear = torch.nn.functional.linear

    utils.dispatch_cpu_unquantized_gemm = keep_plain
    vllm_generation.LLM = functools.partial(vllm_generation.LLM, **CPU_ENGINE)


def measure(folder: Path, started: float, options: dict[str, Any]) -> dict[str, Any]:
    work = Workload(**options["workload"])
    if work.device == "cpu":
        let_trl_use_vllm_on_cpu()
    steps: list[dict[str, float]] = []
    lengths: list[int] = []

    def counting_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        lengths[:] = map(len, completion_ids)
        return reward(completion_ids)

    class Clock(TrainerCallback):
        last = 0.0

        def on_step_end(self, *_: Any, **__: Any) -> None:
            getattr(torch, work.device).synchronize()
            now = time.perf_counter()
            steps.append({"step": now - self.last, "tokens": sum(lengths)})
            self.last = now

    config = GRPOConfig(
        output_dir=str(folder),
        use_cpu=work.device == "cpu",
        max_steps=work.num_steps + 1,
        model_init_kwargs={"dtype": "float32"},  # master weights, as rayrl keeps: bfloat16 would round updates away
        bf16=work.dtype == "bfloat16",
        learning_rate=LR,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        loss_type="dapo",
        epsilon_high=0.28,
        shuffle_dataset=False,
        num_generations=GROUP_SIZE,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=work.num_completions // MICRO_BATCH,
        max_completion_length=work.completion_tokens,
        gradient_checkpointing=False,
        use_vllm=True,
        vllm_mode="colocate",
        vllm_enable_sleep_mode=False,  # both fit at once, which spares it the time
        vllm_max_model_length=work.max_tokens,
        save_strategy="no",
        report_to=[],
    )
    rows = Dataset.from_list(work.rows(work.num_steps + 1))
    GRPOTrainer(options["model"], counting_reward, config, rows, callbacks=[Clock()]).train()
    return {"steps": steps[1:]}


if __name__ == "__main__":
    serve(measure)
