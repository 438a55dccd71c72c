"""The work of a step and of a sync in one process, on vLLM and torch alone, for `harness.run_module`."""

import importlib
import json
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    TORCH_COMPILE_DISABLE="1",
    OMP_NUM_THREADS=str(len(os.sched_getaffinity(0))),
)

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM
from vllm import LLM, SamplingParams
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

from benchmarks.harness import DTYPE, MODEL, data_file, serve
from rayrl.rewards import math_answer
from rayrl.seeds import derive_seed


def group_loss(model: Any, prompt: list[int], completions: list[list[int]], rewards: list[float]) -> torch.Tensor:
    """The prompt once, followed by all its completions."""
    ids, positions, owner, rows = list(prompt), list(range(len(prompt))), [0] * len(prompt), []
    for number, tokens in enumerate(completions, 1):
        rows += [len(prompt) - 1, *range(len(ids), len(ids) + len(tokens) - 1)]
        ids += tokens[:-1]
        positions += range(len(prompt), len(prompt) + len(tokens) - 1)
        owner += [number] * (len(tokens) - 1)
    owners = torch.tensor(owner)
    mask = ((owners[None] == 0) | (owners[None] == owners[:, None])).tril()[None, None]
    logits = model(
        torch.tensor([ids]), mask, torch.tensor([positions]), logits_to_keep=torch.tensor(rows), use_cache=False
    ).logits[0]
    advantages = (torch.tensor(rewards) - sum(rewards) / 8).repeat_interleave(torch.tensor(list(map(len, completions))))
    targets = torch.tensor([token for tokens in completions for token in tokens])
    return (torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none") * advantages).sum()


def broadcast_seconds(num_bytes: int) -> float:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as threads:
        groups = list(threads.map(lambda rank: dist.ProcessGroupGloo(dist.FileStore(f"{folder}/s"), rank, 2), (0, 1)))
        buffers = [torch.ones(num_bytes, dtype=torch.uint8) for _ in groups]
        start = time.perf_counter()
        for work in [group.broadcast(buffer, 0) for group, buffer in zip(groups, buffers, strict=True)]:
            work.wait()
        return time.perf_counter() - start


def load_seconds(llm: LLM, weights: list[tuple[str, torch.Tensor]]) -> float:
    def load(model: Any) -> None:
        with set_current_vllm_config(llm.llm_engine.vllm_config):
            initialize_layerwise_reload(model)
            model.load_weights(weights)
            finalize_layerwise_reload(model, llm.llm_engine.model_config)
            model.lm_head.quant_method.process_weights_after_loading(model.lm_head)  # it is tied

    start = time.perf_counter()
    llm.reset_prefix_cache()
    llm.apply_model(load)
    return time.perf_counter() - start


def measure(folder: Path, started: float, options: dict[str, Any]) -> list[dict[str, float]]:
    importlib.import_module("rayrl.sync.vllm_worker")  # the same shortcuts
    llm = LLM(
        MODEL,
        dtype=DTYPE,
        max_model_len=280,
        enforce_eager=True,
        block_size=32,
        ir_op_priority={"fused_add_rms_norm": ["vllm_c", "native"]},
        max_num_seqs=256,
        enable_chunked_prefill=False,
        max_num_batched_tokens=512,
        kv_cache_memory_bytes=1 << 30,
        logprobs_mode="processed_logprobs",
    )
    tokenizer, model = llm.get_tokenizer(), AutoModelForCausalLM.from_pretrained(MODEL, dtype=DTYPE)
    masters = [parameter.detach().float() for parameter in model.parameters()]  # in float32, the very same memory
    optimizer = torch.optim.AdamW(masters, lr=0.0, fused=True)
    rows = list(map(json.loads, Path(data_file("gsm8k_steps_train.jsonl")).read_text().splitlines()))
    steps = []
    for step in range(options["max_steps"]):
        numbers = range(16 * step, 16 * step + 16)
        chats = [[{"role": "user", "content": rows[number]["prompt"]}] for number in numbers]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        params = [
            SamplingParams(n=8, seed=derive_seed(0, 0, number, 0, 0), max_tokens=24, logprobs=0, detokenize=False)
            for number in numbers
        ]
        start = time.perf_counter()
        outputs = llm.generate([{"prompt_token_ids": ids} for ids in prompts], params, use_tqdm=False)
        row = {"generate": time.perf_counter() - start}

        groups = []
        for number, prompt, output in zip(numbers, prompts, outputs, strict=True):
            completions = [list(one.token_ids) for one in output.outputs]
            texts = tokenizer.batch_decode(completions, skip_special_tokens=True)
            groups.append(
                (prompt, completions, [math_answer(completion=t, answer=rows[number]["answer"]) for t in texts])
            )
        start = time.perf_counter()
        for prompt, completions, rewards in groups:
            if len(set(rewards)) > 1:
                group_loss(model, prompt, completions, rewards).backward()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad, parameter.grad = parameter.grad.float(), None
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        optimizer.step()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.data.copy_(master)
        row["train"] = time.perf_counter() - start

        weights = [(name, parameter.data) for name, parameter in model.named_parameters()]
        row["broadcast"] = broadcast_seconds(sum(tensor.nbytes for _, tensor in weights))
        row["load"] = load_seconds(llm, weights)
        row["tokens"] = sum(len(tokens) for _, completions, _ in groups for tokens in completions)
        steps.append(row)
    return steps


if __name__ == "__main__":
    serve(measure)
