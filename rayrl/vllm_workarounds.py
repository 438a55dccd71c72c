"""Workarounds for faults of vLLM, most of them in its CPU backend. None replaces any of vLLM's computation."""

import multiprocessing
import os
from typing import Any

import ray
import torch
import vllm

from rayrl.errors import UserError

FORKS_SAFELY = "0.32.0"  # another version may start threads or OpenMP before it starts the engine's process
RECURRENT = {"linear_attention", "hybrid", "conv"}  # of transformers' `layer_types`


def safe_cpu_arguments(text_config: Any, dtype: str) -> dict[str, Any]:
    """Returns the engine arguments that keep vLLM from crashing on this model. Raises UserError if none do."""
    if hasattr(text_config, "linear_num_value_heads") and dtype != "bfloat16":  # it would die at the first token
        raise UserError("on a CPU it runs Gated DeltaNet only in bfloat16. Give --rollout.dtype bfloat16.")
    arguments = {"enable_chunked_prefill": False}  # it crashes when it splits the prompt of a seeded request
    if RECURRENT.intersection(getattr(text_config, "layer_types", None) or ()):
        arguments["enable_prefix_caching"] = False  # to cache a state, vLLM must split prompts
    return arguments


def repack_after_update(model: torch.nn.Module, is_tied: bool) -> None:
    """Repacks a tied head and the experts of a mixture, which vLLM forgets to do after a weight update."""
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    for module in model.modules():
        method: Any = getattr(module, "quant_method", None)
        if is_tied and isinstance(module, ParallelLMHead):  # it is never loaded, and would keep its old copy
            method.process_weights_after_loading(module)
        elif isinstance(method, UnquantizedFusedMoEMethod):  # their kernel would read plain weights as packed
            method.moe_kernel.fused_experts.process_weights_after_loading(module)


def keep_lora_off_embeddings() -> None:
    """Keeps vLLM from wrapping the embeddings and the head for LoRA, which rayrl never adapts.

    On a GPU the head's kernel runs over one row per request, and so past the end of a short last chunk of prompt
    log-probs. `lora_target_modules` would need vLLM's own name for every other layer, and skips one that is missed.
    """
    from vllm.lora import model_manager, utils

    def supported(model: torch.nn.Module) -> list[str]:
        embeddings = {name for module in model.modules() for name in getattr(module, "embedding_modules", None) or ()}
        return [name for name in utils.get_supported_lora_modules(model) if name not in embeddings]

    model_manager.get_supported_lora_modules = supported


def fork_engine_process() -> None:
    """Makes vLLM fork its engine's process, which if spawned would import again all that the actor has imported.

    vLLM spawns so that the process may use Ray, and OpenMP after its parent has. Neither happens here.
    """
    if vllm.__version__.partition("+")[0] != FORKS_SAFELY:
        return
    from vllm.v1.engine import utils

    # Without a title of its own it would show as the actor.
    os.register_at_fork(after_in_child=lambda: ray._raylet.setproctitle("VLLM::EngineCore"))
    torch._dynamo.config.disable = os.environ.get("TORCH_COMPILE_DISABLE") == "1"  # torch read it before it was set
    utils.get_mp_context = lambda: multiprocessing.get_context("fork")
